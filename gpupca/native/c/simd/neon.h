// The vector operations on 64-bit Arm. The compiler finds the instructions for all but this one.

#include <arm_neon.h>

#define HAS_LOOK_UP

INLINE Bytes look_up(const uint8_t* table, Bytes nibbles) { return (Bytes)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles); }

#include "plain.h"
