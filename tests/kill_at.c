// Preloaded, it kills a process just before its KILL_AT-th call that makes, renames or removes one
// of an output's hidden files. So a test can stop a run at each such step in turn.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static atomic_int steps;

static void count(const char *path) {
    // The chunks inside a hidden folder are many, and all alike.
    const char *hidden = strstr(path, ".einstream-");
    if (hidden && !strchr(hidden, '/') && ++steps == atoi(getenv("KILL_AT"))) {
        raise(SIGKILL);
    }
}

int open64(const char *path, int flags, ...) {
    mode_t mode = 0;
    if (flags & O_CREAT) {
        va_list rest;
        va_start(rest, flags);
        mode = va_arg(rest, mode_t);
        va_end(rest);
        count(path);
    }
    return NEXT(open64)(path, flags, mode);
}

int mkdir(const char *path, mode_t mode) {
    count(path);
    return NEXT(mkdir)(path, mode);
}

int rename(const char *from, const char *to) {
    count(from);
    return NEXT(rename)(from, to);
}

int unlink(const char *path) {
    count(path);
    return NEXT(unlink)(path);
}
