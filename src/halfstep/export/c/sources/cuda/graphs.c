/* The CUDA graphs of a region's most recent shapes. */
#include <stdlib.h>

#include "gpu.h"

/* A stage's kernels, and the watched words that they were given. A launch with no programs has no node. */
typedef struct Graph {
    CUgraph graph;
    CUgraphExec executable;
    int64_t *watched;
    CUgraphNode nodes[];
} Graph;

/* The driver keeps a graph that is still running until it is done. */
static void destroy_graph(Graph **place) {
    Graph *graph = *place;
    if (!graph) return;
    if (graph->executable) driver.cuGraphExecDestroy(graph->executable);
    if (graph->graph) driver.cuGraphDestroy(graph->graph);
    free(graph);
    *place = NULL;
}

static void forget(Visited *shape) {
    for (int i = 0; i < MOST_STAGES; i++) destroy_graph(shape->graphs + i);
    *shape = (Visited){0};
}

void forget_shapes(Visits *visits) {
    for (int i = 0; i < MOST_SHAPES; i++) forget(visits->shapes + i);
}

/* A new shape takes the place of the least recent. */
static Visited *find_shape(Visits *visits, const Binding *binding) {
    const int64_t *switches = words_of(binding->program->cuda.switches);
    Key key = {.program = binding->program};
    EACH(size, binding->program->cuda.steady, 1) key.sizes[*size] = binding->sizes[*size];
    for (int64_t i = 0; i < binding->program->cuda.switches.count; i++)
        key.switches[i / 64] |= (uint64_t)(binding->words[switches[i]] != 0) << i % 64;
    Visited *oldest = visits->shapes;
    for (Visited *shape = visits->shapes; shape < visits->shapes + MOST_SHAPES; shape++) {
        if (!memcmp(&shape->key, &key, sizeof key)) return shape;
        if (shape->last_visit < oldest->last_visit) oldest = shape;
    }
    forget(oldest);
    oldest->key = key;
    return oldest;
}

Visited *visit(Visits *visits, const Binding *binding, int has_changed) {
    if (has_changed) visits->current = find_shape(visits, binding);
    visits->current->visits++;
    visits->current->last_visit = ++visits->visits;
    return visits->current;
}

/* The node of one of a program's launches, with the present addresses in its descriptors. NULL if it is left out. */
static int find_node(Context *context, const Binding *binding, int64_t number, const NodeParameters **node) {
    const CudaLaunches *cuda = &binding->program->cuda;
    const int64_t *row = words_of(cuda->launches) + 3 * number, *calls = words_of(cuda->calls);
    *node = binding->words[calls[row[2]] + CALL_WHEN] ? (const void *)(binding->words + row[0]) : NULL;
    return make_calls(context, binding->words, calls + row[1], row[2] - row[1]);
}

/* Where the GPU allows, each kernel starts early, and itself waits for the results of the one before. */
static int add_nodes(Context *context, const Binding *binding, const int64_t *stage, Graph *graph) {
    CUgraphEdgeData edge = {0};
    if (STARTS_EARLY) {
        edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
        edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    }
    DRIVER(context, cuGraphCreate, &graph->graph, 0);
    for (int64_t i = 0, last = -1; i < stage[1]; i++) {
        const NodeParameters *node;
        TRY(find_node(context, binding, stage[0] + i, &node));
        if (!node) continue;
        DRIVER(context, cuGraphAddKernelNode_v2, graph->nodes + i, graph->graph, NULL, 0, node);
        if (last >= 0)
            DRIVER(context, cuGraphAddDependencies_v2, graph->graph, graph->nodes + last, graph->nodes + i, &edge, 1);
        last = i;
    }
    DRIVER(context, cuGraphInstantiateWithFlags, &graph->executable, graph->graph, 0);
    return 0;
}

int make_graph(Context *context, const Binding *binding, const int64_t *stage, Graph **made) {
    Span watched = binding->program->cuda.watched;
    if (!(*made = calloc(1, sizeof(Graph) + stage[1] * sizeof(CUgraphNode) + watched.count / 2 * sizeof(int64_t))))
        return fail(context, HALFSTEP_NO_MEMORY, "There is no memory for a CUDA graph.");
    int64_t *value = (*made)->watched = (int64_t *)((*made)->nodes + stage[1]);
    EACH(pair, watched, 2) *value++ = binding->words[pair[1]];
    int status = add_nodes(context, binding, stage, *made);
    if (status) destroy_graph(made);
    return status;
}

/* Kernels whose words have changed read their parameters again. Launches that are already queued keep the old ones. */
static int update(Context *context, const Binding *binding, const int64_t *stage, Graph *graph) {
    int64_t last = -1, *value = graph->watched;
    EACH(pair, binding->program->cuda.watched, 2) {
        int64_t i = pair[0] - stage[0], old = *value;
        const NodeParameters *node;
        if ((*value++ = binding->words[pair[1]]) == old) continue;
        if (i < 0 || i >= stage[1] || i == last || !graph->nodes[i]) continue;
        TRY(find_node(context, binding, pair[0], &node));
        DRIVER(context, cuGraphExecKernelNodeSetParams_v2, graph->executable, graph->nodes[i], node);
        last = i;
    }
    return 0;
}

int launch_graph(Context *context, const Binding *binding, const int64_t *stage, Graph **graph, CUstream stream) {
    int status = update(context, binding, stage, *graph);
    if (!status) return checked(context, "cuGraphLaunch", driver.cuGraphLaunch((*graph)->executable, stream));
    destroy_graph(graph);
    return status;
}
