/* A context's threads. */
#include <pthread.h>

typedef struct { struct Team *team; int64_t number; pthread_t handle; } Worker;

typedef struct Team {
    Block words;
    Worker *workers;
    int size, is_ending;
    unsigned wakes;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t alarm;
} Team;

int start_team(Team *team, int size);
void end_team(Team *team);
void run_layers(Team *team, int64_t *header, int is_parallel);
