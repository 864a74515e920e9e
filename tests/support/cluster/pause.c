/* The process that holds a pod's namespaces. Clusters pull theirs from a registry; this one has none. */
#include <signal.h>
#include <unistd.h>

static void leave(int number) { _exit(0); }

int main(void) {
    signal(SIGTERM, leave);
    for (;;) pause();
}
