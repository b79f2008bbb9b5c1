/* The paths that every machine has, whatever its image. */
#pragma once

#define WORKDIR "/app"
#define TOOLS_DIR "/dev/agentenv" /* on PATH, so its only files are commands */
#define INTERNAL_DIR TOOLS_DIR "/internal"
#define SCRIPT_PATH INTERNAL_DIR "/script"
#define PRELOAD_PATH INTERNAL_DIR "/preload.so"
#define FILES_PATH INTERNAL_DIR "/files"
#define ENVD_PATH INTERNAL_DIR "/envd"
#define INIT_PATH INTERNAL_DIR "/init"
#define PRISTINE_LINK INTERNAL_DIR "/pristine" /* leads to PRISTINE_FD */
#define PRISTINE_DIR INTERNAL_DIR "/pristine-mount"
#define LIVE_DIR INTERNAL_DIR "/live" /* for a verifier on the pristine root */
#define RECORD_PATH "/dev/record"     /* in the pristine root */
#define PRIVATE_DIR TOOLS_DIR "/private"
#define AS_USER_PATH TOOLS_DIR "/as-user"
#define VM_STAGE "/stage"
#define POLICY_CGROUP "/cgroup/policy" /* in a VM, until the root is switched */

#define SIDECARS_FOLDER "sidecars" /* in a scratch space or a layer */
