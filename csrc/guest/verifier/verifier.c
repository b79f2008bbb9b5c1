/* What only the verifier has: a private directory, for its tests and its reward. */
#include <sched.h>
#include <sys/stat.h>

#include "container/profile.h"
#include "files/files.h"
#include "files/unpack.h"
#include "rootfs/mounts.h"
#include "rootfs/paths.h"
#include "shell/submission.h"
#include "verifier/pristine.h"
#include "verifier/verifier.h"

/* Where the host has staged one of these folders, it covers that path too. */
static const char *const covered[][2] = {{"tests", "/tests"}, {"logs", "/logs/verifier"}};

static int private = -1, reward = -1;

int verifier_open(void)
{
    if (private < 0 && (private = detached_tmpfs()) < 0)
        return fail("create the verifier's directory");
    return 0;
}

int verifier_stage(struct call *call)
{
    if (verifier_open())
        return -1;
    int result = fchdir(private) ? fail("enter the verifier's directory") : archive_unpack(call);
    return chdir("/") ? fail("leave the verifier's directory") : result;
}

static int mount_private(void)
{
    if (unshare(CLONE_NEWNS) || attach_mount(private, PRIVATE_DIR) || chdir(PRIVATE_DIR))
        return fail("mount the verifier's directory");
    for (size_t i = 0; i < COUNT(covered); i++)
        if (!access(covered[i][0], F_OK) && mount(covered[i][0], covered[i][1], "", MS_BIND, NULL))
            return fail("mount %s", covered[i][1]);
    return 0;
}

/* Gives this process alone the private directory. */
int verifier_become(char **environment)
{
    pristine_set_path(environment);
    if (mount_private())
        return -1;
    const char *answer = submission_answer();
    environment_export(environment, "ANSWER=%s", answer ? answer : "");
    environment_put(environment, "REWARD_FILE=" PRIVATE_DIR "/reward");
    environment_put(environment, "BASH_ENV=");
    /* With it, glibc asks no nscd for hosts, on whose socket the policy could listen. */
    environment_put(environment, "LOCALDOMAIN=");
    /* The shell keeps here-documents there, and /tmp is the policy's. */
    environment_put(environment, "TMPDIR=" PRIVATE_DIR);
    return 0;
}

/* Appends the start of the reward file to the reply's text, and lets go of the directory. */
void verifier_close(struct wire_reply *reply, char *text)
{
    scoped_fd int directory = steal_fd(&private);
    close_and_clear(&reward);
    reward = openat(directory, "reward", O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);
    reply->arg = 0;
    if (reward < 0 && errno == ENOENT)
        return;
    ssize_t got = read(reward, text + reply->length, WIRE_MAX_REWARD);
    reply->flags |= WIRE_HAS_REWARD;
    reply->arg = (uint64_t)MAX(got, 0);
    reply->length += (uint32_t)reply->arg;
    if (got == WIRE_MAX_REWARD)
        reply->flags |= WIRE_MORE;
    else
        close_and_clear(&reward);
}

int verifier_read_reward(struct call *call)
{
    struct stat status;
    if (fstat(reward, &status) || file_read_chunk(reward, "the reward file", call))
        return fail("read the reward file");
    call->reply.arg = (uint64_t)status.st_size;
    return 0;
}
