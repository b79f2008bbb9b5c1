#pragma once

void pids_prepare(void);
_Noreturn void pids_serve(int agent);
void pids_align(int init);
void pids_align_now(int init);
