#pragma once

int tcp_main(char **words);
