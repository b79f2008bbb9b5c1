#pragma once

#include "base/system.h"

#define EMPTY_LAYER "image/empty"

/* A layer can take four: its files and its whiteouts, and those of its delta base. */
enum { MAX_IMAGE_FOLDERS = 128, IMAGE_LIST_BYTES = MAX_IMAGE_FOLDERS * sizeof "image/9999:" };

/* Each layer is NUL-ended, and an empty one begins the next image. */
int image_attach_trees(int base, const char *trees, size_t length);
int image_attach_devices(const char *paths, size_t length);
bool image_has_others(void);
int image_list_layers(uint64_t image, char list[IMAGE_LIST_BYTES]); /* as an overlay's lowerdir */
