/* Workers spin in the worker loop while there is work and briefly after, and then sleep here. */
#include <signal.h>
#include <stdlib.h>

#include "context.h"
#include "team.h"

static int64_t *shared_words(Team *team) { return (int64_t *)team->words.data; }
static _Atomic int64_t *busy_word(Team *team) { return (_Atomic int64_t *)shared_words(team) + TEAM_BUSY; }

static void *serve(void *argument) {
    Worker *worker = argument;
    Team *team = worker->team;
    for (;;) {
        pthread_mutex_lock(&team->lock);
        team->sleepers++;
        for (unsigned seen = team->wakes; seen == team->wakes && !team->is_ending && !*busy_word(team);)
            pthread_cond_wait(&team->alarm, &team->lock);
        team->sleepers--;
        int is_ending = team->is_ending;
        pthread_mutex_unlock(&team->lock);
        if (is_ending) return NULL;
        WORKER_LOOP(shared_words(team), worker->number);
    }
}

static void wake(Team *team, int is_ending) {
    pthread_mutex_lock(&team->lock);
    team->wakes++;
    team->is_ending = is_ending;
    pthread_cond_broadcast(&team->alarm);
    pthread_mutex_unlock(&team->lock);
}

/* If the system allows fewer threads, the team is smaller. Signals go to the program's own threads. */
int start_team(Team *team, int size) {
    *team = (Team){.size = 1, .lock = PTHREAD_MUTEX_INITIALIZER, .alarm = PTHREAD_COND_INITIALIZER};
    TRY(reserve_on_host(NULL, &team->words, 8 * TEAM_WORDS + size * sizeof(Worker)));
    team->workers = (Worker *)(shared_words(team) + TEAM_WORDS);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; team->size < size; team->size++) {
        Worker *worker = team->workers + team->size;
        *worker = (Worker){.team = team, .number = team->size};
        if (pthread_create(&worker->handle, NULL, serve, worker)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    shared_words(team)[TEAM_SIZE] = team->size;
    return 0;
}

void end_team(Team *team) {
    wake(team, 1);
    for (int number = 1; number < team->size; number++) pthread_join(team->workers[number].handle, NULL);
    free(team->words.allocated);
}

void run_layers(Team *team, int64_t *header, int is_parallel) {
    if (is_parallel) {
        *busy_word(team) = 1;
        if (team->sleepers) wake(team, 0);
    }
    for (int64_t cursor = 0; (cursor = CALLER_LOOP(header, is_parallel ? shared_words(team) : NULL, cursor));) {}
    if (is_parallel) *busy_word(team) = 0;
}
