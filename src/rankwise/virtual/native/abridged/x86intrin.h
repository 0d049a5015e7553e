// c10 includes all the vector instructions for the sake of __rdtsc.
#include <x86gprintrin.h>
