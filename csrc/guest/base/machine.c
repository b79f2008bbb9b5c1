/* What kind of machine this is: the settings that the host starts us with. */
#include <stdio.h>

#include "base/machine.h"

struct machine machine = {
    .policy_cgroup = -1, .policy_cgroup_folder = -1, .scratch = -1, .framebuffer = -1};

bool machine_read_settings(char **arguments)
{
    for (; *arguments; arguments++) {
        char name[32];
        unsigned long long value;
        if (!strncmp(*arguments, "disks=", strlen("disks="))) {
            machine.disks = *arguments + strlen("disks=");
            continue;
        }
        if (!strncmp(*arguments, "tree=", strlen("tree=")) &&
            machine.tree_count < COUNT(machine.trees)) {
            machine.trees[machine.tree_count++] = *arguments + strlen("tree=");
            continue;
        }
        if (sscanf(*arguments, "%31[a-z_]=%llu", name, &value) != 2)
            return false;
        if (!strcmp(name, "vcpus"))
            machine.vcpus = (unsigned)value;
        else if (!strcmp(name, "max_processes"))
            machine.max_processes = (unsigned)value;
        else if (!strcmp(name, "memory_mib"))
            machine.memory_mib = (unsigned)value;
        else if (!strcmp(name, "disk_mib"))
            machine.disk_mib = (unsigned)value;
        else if (!strcmp(name, "building"))
            machine.building = value;
        else if (!strcmp(name, "pmem_layers"))
            machine.pmem_layers = (unsigned)value;
        else if (!strcmp(name, "framebuffer_bytes"))
            machine.framebuffer_bytes = value;
        else if (!strcmp(name, "framebuffer_address"))
            machine.framebuffer_offset = value;
        else
            return false;
    }
    return true;
}
