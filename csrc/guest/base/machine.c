/* What kind of machine this is: the settings that the host starts us with. */
#include <argz.h>
#include <inttypes.h>
#include <stdio.h>

#include "base/machine.h"

struct machine machine = {
    .policy_cgroup = -1, .policy_cgroup_folder = -1, .scratch = -1, .framebuffer = -1};

static bool read_setting(const char *setting)
{
    unsigned building;
    if (!strncmp(setting, "disks=", strlen("disks=")))
        machine.disks = setting + strlen("disks=");
    else if (!strncmp(setting, "tree=", strlen("tree=")))
        return !argz_add(&machine.trees, &machine.trees_length, setting + strlen("tree="));
    else if (sscanf(setting, "building=%u", &building) == 1)
        machine.building = building;
    else
        return sscanf(setting, "vcpus=%u", &machine.vcpus) == 1 ||
               sscanf(setting, "max_processes=%u", &machine.max_processes) == 1 ||
               sscanf(setting, "memory_mib=%u", &machine.memory_mib) == 1 ||
               sscanf(setting, "disk_mib=%u", &machine.disk_mib) == 1 ||
               sscanf(setting, "pmem_layers=%u", &machine.pmem_layers) == 1 ||
               sscanf(setting, "framebuffer_bytes=%" SCNu64, &machine.framebuffer_bytes) == 1 ||
               sscanf(setting, "framebuffer_address=%" SCNu64, &machine.framebuffer_offset) == 1;
    return true;
}

bool machine_read_settings(char **arguments)
{
    while (*arguments && read_setting(*arguments))
        arguments++;
    return !*arguments;
}

bool machine_has_fixed_names(void)
{
    return machine.has_sidecars || machine.restrictions >> WIRE_FIXED_NAMES_BIT & 1;
}
