/* What can be wrong with a checkpoint's folder before any file in it is read. Any thread. */
#pragma once

#include "engine/base/error.h"

/* Refuses a path that is a file, and a folder where one of a model's files is a link to nothing. */
bool folder_check(const char *folder, struct error *err);
