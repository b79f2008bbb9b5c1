#pragma once

int watch_folder(char **words);
