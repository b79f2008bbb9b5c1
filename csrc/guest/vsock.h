/* vsock addresses. Older kernel headers compile only after the C library's own. */
#pragma once

#include <sys/socket.h>

#include <linux/vm_sockets.h>
