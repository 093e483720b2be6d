/* Answers each line with the number of lines so far, with a thread for each connection. */
#include <netdb.h>
#include <pthread.h>
#include <stdio.h>

static _Atomic int count;

static void *answer(void *fd)
{
    FILE *input = fdopen((long)fd, "r");
    for (char line[100]; fgets(line, sizeof line, input);)
        dprintf((long)fd, "%d\n", ++count);
    fclose(input);
    return NULL;
}

int main(int words, char **arguments)
{
    struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_ADDRCONFIG};
    if (words != 2 || getaddrinfo("localhost", arguments[1], &hints, &found))
        return 1;
    int listener = socket(found->ai_family, SOCK_STREAM, 0);
    if (bind(listener, found->ai_addr, found->ai_addrlen) || listen(listener, 9))
        return 2;
    for (pthread_t thread;; pthread_detach(thread))
        pthread_create(&thread, NULL, answer, (void *)(long)accept(listener, NULL, NULL));
}
