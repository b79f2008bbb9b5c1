/* ASan knows one stack for each thread, but the guest agent's clones run on static arrays.
 * The linker's --wrap puts these in the way of the real functions. */
#include <sanitizer/asan_interface.h>

enum { SMALLEST_STACK = 1 << 16 };

extern char __bss_start[], _end[];
int __real_clone(int (*run)(void *), void *top, int flags, void *argument);
void __real___asan_handle_no_return(void);

/* The last clone on this stack never returned, so its frames are still poisoned. */
int __wrap_clone(int (*run)(void *), void *top, int flags, void *argument)
{
    __asan_unpoison_memory_region((char *)top - SMALLEST_STACK, SMALLEST_STACK);
    return __real_clone(run, top, flags, argument);
}

void __wrap___asan_handle_no_return(void)
{
    char *frame = __builtin_frame_address(0);
    if (frame < __bss_start || frame >= _end)
        __real___asan_handle_no_return();
}
