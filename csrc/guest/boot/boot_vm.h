#pragma once

int vm_main(void);
