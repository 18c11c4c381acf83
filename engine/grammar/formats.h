/* The values of the "format" keyword. Any thread. */
#pragma once

/* A pattern that only valid texts of the format match, or NULL if the format is unknown. */
const char *format_pattern(const char *name);
