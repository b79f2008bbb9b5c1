/* The protocol between host and guest agent: one request, then one reply, each a fixed header
 * and a payload. Both ends run on one CPU, so fields are in its byte order.
 *
 * Saved snapshots hold an old guest agent: add ops and flags, never renumber them.
 * cffi reads the declarations below as they stand, so they use no macro. */
#pragma once

#include <stdint.h>

enum {
    WIRE_VERSION = 1,
    WIRE_VSOCK_PORT = 52,
    WIRE_PROXY_PORT = 61080, /* on the guest's loopback, above the ephemeral ports */
    WIRE_DIAL_PORT = 53,     /* on vsock: takes "ADDRESS PORT\n" of the guest's, and answers "\n" */
    WIRE_STREAM_PORT = 54,   /* on vsock: takes stream connections */
    WIRE_EGRESS_PORT = 55,   /* the host's, on vsock: takes what WIRE_LISTEN's socket would */
    WIRE_MAX_SIDECARS = 16,
    WIRE_MAX_IMAGES = 32,  /* of one machine */
    WIRE_MAX_VOLUMES = 64, /* of one sidecar */
    WIRE_MAX_ACTION = 2097152,
    WIRE_MAX_PAYLOAD = 2101248, /* above WIRE_MAX_ACTION, so the guest can refuse an action */
    WIRE_MAX_OUTPUT = 67108864,
    WIRE_MIN_OUTPUT = 128,
    WIRE_MAX_REWARD = 1048576, /* of a reward file, in a verifier's reply */
    WIRE_MAX_ANSWER = 65536,
    WIRE_MAX_PROFILE = 131072,
    WIRE_MAX_VARIABLES = 1000,
    WIRE_CHUNK = 1048576, /* files and archives move in pieces of this size */
    WIRE_MAX_HANDLES = 512,
    WIRE_MAX_STREAM_CONNECTIONS = 860, /* Firecracker has 1,023, and the proxy can take 128. */
    WIRE_STREAM_CHUNK = 262144,
    /* On a busy host a time limit may last this many times as long, and this much more. */
    WIRE_MAX_STRETCH = 256,
    WIRE_STRETCH_SLACK_MS = 60000,
};

enum wire_op {
    WIRE_HELLO = 1, /* wire_hello. Replies with WIRE_VERSION as its status. */
    WIRE_START = 2, /* NUL-ended read-only paths; one after a "=" only cannot be moved. Replaces the
                       policy's container and its shell. */
    WIRE_RUN = 3,   /* An action for the lasting shell. Replies with its output. See mailbox.h. */
    WIRE_CANCEL = 4,  /* Ends a running action early, or a supervisor's episode. It has no reply. */
    WIRE_SCRIPT = 5,  /* A script, run outside the policy's container; arg is the seed. */
    WIRE_VERIFY = 6,  /* Likewise. The reply ends with its arg bytes of reward file. */
    WIRE_WRITE = 7,   /* path, NUL, data; arg is the offset. */
    WIRE_READ = 8,    /* path; arg is the offset. */
    WIRE_PACK = 9,    /* The next wire_records of paths between NULs, or of all changes; arg 0
                         rewinds. */
    WIRE_UNPACK = 10, /* wire_records */
    WIRE_FREEZE = 11, /* Stops every process. Replies with the names of the extra ones, and as its
                         arg with their number, services and handles included. */
    WIRE_THAW = 12,
    WIRE_FRAME = 13, /* Replies with the framebuffer's first bytes, where the host cannot map it. */
    WIRE_QUERY = 14, /* Like WIRE_RUN, but leaves no trace in the shell's status or output. */
    WIRE_MAPPED = 15,  /* To the launcher: its ids are mapped; arg is how many. */
    WIRE_LAUNCH = 16,  /* With descriptors; arg is a wire_launch mask. */
    WIRE_PROFILE = 17, /* NUL-ended directory, user and NAME=VALUEs, for what starts from now on. */
    WIRE_SERVICE = 18, /* Like WIRE_SCRIPT, but WIRE_FREEZE does not name what it leaves running. */
    WIRE_STAGE = 19,   /* wire_records with relative paths, for the next verifier alone */
    WIRE_ANSWER = 20,  /* Replies with what the policy submitted. arg is a wire_answer. */
    WIRE_LISTEN = 21,  /* The reply carries a socket that passes on connections: see wire_origin. */
    WIRE_CLOCK = 22,   /* The reply's arg is the ms that actions took since the last such call. */
    WIRE_DRIVER =
        23,          /* A command that is to answer WIRE_DRIVE. With no time-out it starts later. */
    WIRE_DRIVE = 24, /* Like WIRE_RUN, but a line for the driver, which replies with a line. */
    WIRE_READ_DIRECT = 25, /* Like WIRE_READ, but follows no symlink. */
    WIRE_SOCKETS = 26, /* The reply carries a socket that answers an address family's byte with a
                          new TCP socket of the guest's. */
    WIRE_SPLIT = 27, /* Like a rewinding WIRE_PACK that sends nothing, and then leaves out the files
                        that a layer is to hold. arg is a wire_split; the reply's is their size. */
    WIRE_SEAL = 28,  /* After those records. The reply carries the scratch space's mount, with the
                        changes of the sidecars whose bits arg has. */
    WIRE_KEEP =
        29, /* To the launcher, with a channel and that mount: starts the layer's process. */
    WIRE_MOUNT = 30,  /* To a layer's process, whose mount the reply carries. It also takes
                         WIRE_PACK,  with a sidecar's number as the payload, or none. */
    WIRE_ATTACH = 31, /* To a VM with no root yet: its layers' NUL-ended devices, lowest first. An
                         empty one begins the next image. */

    /* The rest come on stream connections, which are served side by side. Their arg is a handle:
     * a number that the host chooses for a process or a TCP connection. A snapshot cuts every
     * connection, so each of these may be repeated on another, and then has no further effect. */
    WIRE_SPAWN = 32,    /* wire_spawn. Replies with the pid as its status. */
    WIRE_CONNECT = 33,  /* wire_connect */
    WIRE_EXCHANGE = 34, /* wire_exchange, then input. Replies with the output of one stream. */
    WIRE_SIGNAL = 35,   /* wire_signal */
    WIRE_RESIZE = 36,   /* wire_size */
    WIRE_RELEASE = 37,  /* Forgets the handle. Its output is dropped, and a terminal hangs up. */
    WIRE_END = 38,      /* Likewise, but first kills a running process and all that it started. */
    WIRE_INHERIT = 39, /* Replies with a wire_exchange's offsets, for a clone's host to go on at. */
    WIRE_WAITED = 40,  /* The reply's arg, like WIRE_END's, is the ms that the host has kept the
                          machine waiting since the process started. */

    /* These come on the channel again. */
    WIRE_RECORD = 48, /* The system is now as the episode starts with it: see pristine.c. */
    WIRE_REVIEW = 49, /* NUL-ended paths that the verifier may take from the policy after all.
                         Replies with those that it will not, and then has a status of 1. With an
 arg, the verifier is expected to run `untrusted`. */
    WIRE_REWARD =
        50,         /* More of the last reward file; arg is the offset. The reply's is its size. */
    WIRE_DISK = 51, /* The reply's status is ENOSPC if the host's disk has been full. */
    /* A folder's path; arg is the offset. Replies with NUL-ended names. A folder's ends in "/". */
    WIRE_NAMES = 52,
    WIRE_CHANGED_NAMES = 53, /* Those in the upper layers. A replaced folder's has no "/". */
    /* NUL-ended ways out: each "ADDRESS/BITS" to route, or "ADDRESS PORT" of loopback. The reply
     * has a status and a text if only the proxy's port could be opened. */
    WIRE_EGRESS = 54,
    WIRE_MOUNT_IMAGE = 55, /* A path; arg is the image's number. */

    /* Sidecars are numbered from 1 as they are added, and the policy's container is 0. A network
     * has the number of a container. Unless noted, arg is such a number. */
    WIRE_ADD_SIDECAR = 56, /* Makes its root; arg is the image's number. */
    WIRE_NETWORK = 57,     /* A byte, true if it has a way out, then NUL-ended "NAME ADDRESS"es. */
    WIRE_LINK = 58,        /* Two wire_link_ends. */
    WIRE_START_SIDECAR = 59, /* wire_sidecar */
    WIRE_AWAIT_SIDECAR = 60, /* wire_await. If that fails, it replies as WIRE_SCRIPT does. */
    WIRE_STOP = 61,          /* The time-out is the grace period. */
    WIRE_RUNNING = 62,       /* The reply's arg has a bit for each sidecar that runs. */
    WIRE_FOCUS = 63,         /* WIRE_PACK and WIRE_UNPACK are for that container from now on. */
    /* For the policy and the services: arg has a bit for each capability to drop, and one more. */
    WIRE_RESTRICT = 64,
    WIRE_BUSY = 65, /* The reply's arg is WIRE_FREEZE's, but nothing is stopped. */
};

enum { WIRE_FIXED_NAMES_BIT = 62 /* of /etc/hosts, for verifiers */, WIRE_NO_NEW_PRIVILEGES_BIT };

/* A connection comes to the host with a line: one of these, and then " proxy" for a client of the
 * proxy's port, " connect HOST PORT" for plain TCP, or " resolve NAME", to which the host says "y"
 * if the name may be used. */
enum wire_origin { WIRE_FROM_POLICY = 48, WIRE_FROM_SCRIPT, WIRE_FROM_VERIFIER }; /* digits */

enum wire_answer { WIRE_ANSWER_READ, WIRE_ANSWER_FORGET, WIRE_ANSWER_SET /* to the payload */ };

enum wire_split { WIRE_SPLIT_ALL, WIRE_SPLIT_UNNOTICED /* Renames and hard links must work on. */ };

/* WIRE_START's arg. Its reply has WIRE_SHELL_LOST if the start-up files had to be skipped. */
enum { WIRE_START_NO_STARTUP_FILES = 1 };

/* WIRE_RUN's arg. */
enum { WIRE_RUN_MAILBOX = 1 };

enum wire_flag {
    WIRE_FAILED = 1, /* The payload says why, and the status is an errno. */
    WIRE_TIMED_OUT = 2,
    WIRE_SHELL_LOST = 4, /* The next action gets a new shell. */
    WIRE_SUBMITTED = 8,
    WIRE_SIGNALLED = 16, /* The status is a signal's number. */
    WIRE_HAS_REWARD = 32,
    WIRE_MORE = 64,      /* Ask again for the rest. */
    WIRE_BAD_PATH = 128, /* With WIRE_FAILED: a path of the request is to blame. */
    /* The rest answer a call on a handle. */
    WIRE_EXITED = 256,    /* The status is the process's. */
    WIRE_IS_STDERR = 512, /* Otherwise the payload is of stdout. */
    WIRE_INPUT_BROKEN = 1024,
    WIRE_STDOUT_ENDED = 2048,
    WIRE_STDERR_ENDED = 4096,
    WIRE_WAS_RESET = 8192, /* That is how a TCP connection's output has ended. */
    /* No reply yet, but a header that comes before it. The host has kept the machine waiting for a
     * CPU for arg more ms, and the request's time-out has moved by as much. */
    WIRE_POSTPONED = 16384,
};

/* To the launcher, a WIRE_LAUNCH brings a new supervisor's channel and its cgroups, and the reply's
 * status is its pid. To a supervisor it brings a new guest agent's channel, the socket that passes
 * it stream connections, its framebuffer and its layers from the lowest up, and has no reply. A
 * payload is the profile for a new zygote. */
enum wire_launch {
    WIRE_LAUNCH_WINDOW = 1,     /* There is a framebuffer. */
    WIRE_LAUNCH_CGROUP2 = 2,    /* one directory; without it, cgroup v1 `tasks` files */
    WIRE_LAUNCH_MAY_SEAL = 8,   /* It may become a layer. */
    WIRE_LAUNCH_CPU_USAGE = 16, /* The last descriptor is the file of the cgroup's CPU time. */
    WIRE_LAUNCH_DISK_SHIFT = 8, /* The bits above hold the number of its folder on disk. */
};

enum {
    WIRE_MAX_LAYERS = 14,
    WIRE_MAX_DESCRIPTORS = 8, /* to the launcher */
    WIRE_MAX_PASSED = 17,     /* descriptors with any one request */
};

struct wire_request {
    uint32_t id;
    uint32_t length;
    uint32_t op;
    uint32_t timeout_ms;
    uint64_t reply_limit;
    uint64_t arg;
};

struct wire_reply {
    uint32_t id;
    uint32_t length;
    uint32_t flags;
    int32_t status;
    uint64_t arg; /* for WIRE_RUN and WIRE_SCRIPT, the bytes cut from the output */
};

struct wire_hello {
    int64_t realtime_ns;
    uint8_t entropy[32];
    uint32_t identity;
    uint32_t shell_seed;
};

struct wire_size {
    uint16_t rows, columns;
};

enum wire_spawn_flag {
    WIRE_SPAWN_IN_SHELL = 1,      /* Its one word is a command for the shell. */
    WIRE_SPAWN_NO_INPUT = 2,      /* Its stdin is /dev/null. */
    WIRE_SPAWN_ENDS_AT_EXIT = 4,  /* So does its output, even if a background job holds it open. */
    WIRE_SPAWN_INHERITABLE = 8,   /* A clone keeps the handle. */
    WIRE_SPAWN_SERVICE = 16,      /* WIRE_FREEZE names neither it nor what it starts. */
    WIRE_SPAWN_SIDECAR_SHIFT = 8, /* The bits above hold its container's number. */
};

/* Followed by NUL-ended strings: the directory, the user, each NAME=VALUE, and each word. */
struct wire_spawn {
    uint32_t flags;
    uint32_t timeout_ms; /* or 0 */
    uint32_t variable_count;
    struct wire_size terminal; /* With no rows, it has pipes. */
};

struct wire_link_end {
    uint32_t network;
    uint8_t address[4];
};

enum wire_restart { WIRE_RESTART_NEVER, WIRE_RESTART_ON_FAILURE, WIRE_RESTART_ALWAYS };

/* Followed by its settings, and then by its first process, as WIRE_SPAWN has one. Each setting is
 * NUL-ended, and starts with a letter:
 *
 *   hNAME            the host name
 *   sPATH=VALUE      a file of /proc/sys
 *   tOPTIONS PATH    a tmpfs, or with x one from which programs may run
 *   vNUMBER PATH     a volume, which is that container's file or folder
 *   wPATH, rPATH     where the last volume goes, writable or read-only */
struct wire_sidecar {
    uint64_t restrictions; /* as WIRE_RESTRICT takes them */
    uint32_t network;
    uint16_t restart, max_restarts; /* 0 is no limit */
    uint32_t stop_signal, shm_mib;
    uint16_t is_read_only, has_init;
    uint32_t settings_length;
};

/* Followed by a NUL-ended text, and then by any health check, as WIRE_SPAWN has a process. The
 * sidecar is not ready while that text is in the command line of any of its processes. */
struct wire_await {
    uint16_t until_exit;
    uint16_t may_exit; /* with status 0, if it has no health check */
    uint32_t probe_timeout_ms;
};

/* To a port of the guest's loopback. What the server sends is the handle's stdout. */
struct wire_connect {
    uint16_t port;
    uint16_t is_ipv6;
};

/* Each is also a bit's number in a wire_exchange. */
enum wire_stream { WIRE_STDIN, WIRE_STDOUT, WIRE_STDERR, WIRE_EXIT };

/* It is answered when there is output, when the input has been taken, when all else that is wanted
 * has ended, or else at the request's time-out. The reply's arg is the offset that stdin has
 * reached. Output is kept until an offset is past it, so a reply that is lost loses nothing. */
struct wire_exchange {
    uint32_t wanted;
    uint32_t closed; /* stdin only after this input */
    uint64_t offsets[3];
};

struct wire_signal {
    uint32_t number; /* SIGKILL also goes to all that the process started. */
    uint32_t serial; /* differs from the last signal's */
};

enum wire_record_kind {
    WIRE_RECORD_REMOVE = 1,
    WIRE_RECORD_CREATE = 2,   /* data is a symlink's target; number is a file's size */
    WIRE_RECORD_DATA = 3,     /* number is the offset */
    WIRE_RECORD_HARDLINK = 4, /* data is the existing path */
    WIRE_RECORD_FINISH = 5,   /* sets owner, mode and time; number is the mtime in ns */
    WIRE_RECORD_PLACE = 6,    /* Like CREATE, but makes parents, and keeps a link to a directory. */
    WIRE_RECORD_ATTRIBUTE = 7, /* data is an extended attribute's name, a NUL and its value */
};

/* One change to a file tree, followed by its path and its data. */
struct wire_record {
    uint32_t kind;
    uint32_t mode;
    uint32_t uid;
    uint32_t gid;
    uint32_t path_length;
    uint32_t data_length;
    int64_t number;
};
