#pragma once

int init_main(char **words);
