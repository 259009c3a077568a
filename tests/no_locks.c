/* Preloaded, this makes a local disk behave as Lustre does: flock fails (noflock), or with
 * -DLOCAL locks nothing that another machine would see (localflock); and a rename takes a while. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <unistd.h>

int flock(int descriptor, int operation) {
#ifdef LOCAL
    return 0;
#else
    errno = ENOSYS;
    return -1;
#endif
}

int rename(const char *from, const char *to) {
    int (*real)(const char *, const char *) = dlsym(RTLD_NEXT, "rename");
    int status = real(from, to);
    int cause = errno;
    usleep(30000);
    errno = cause;
    return status;
}
