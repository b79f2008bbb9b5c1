#pragma once

int untrusted_main(char **command);
