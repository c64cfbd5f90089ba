// The vector operations by AVX2 (8 lanes) or AVX-512 (16). plain.h says what each one does.

#include <immintrin.h>

#define HAS_COVARIANCE

#if LANES == 16
#define INTRINSIC(name) _mm512_##name
#define BY_WIDTH(avx2, avx512) avx512
typedef __m512i Integers;
#else
#define INTRINSIC(name) _mm256_##name
#define BY_WIDTH(avx2, avx512) avx2
typedef __m256i Integers;
#endif

INLINE Floats load_floats(const void* at) { return INTRINSIC(loadu_ps)(at); }
INLINE Floats all_floats(float value) { return INTRINSIC(set1_ps)(value); }
INLINE Doubles all_doubles(double value) { return INTRINSIC(set1_pd)(value); }
INLINE Words all_words(uint32_t value) { return (Words)INTRINSIC(set1_epi32)((int)value); }
INLINE Floats fma_floats(Floats a, Floats b, Floats c) { return INTRINSIC(fmadd_ps)(a, b, c); }
INLINE Doubles fma_doubles(Doubles a, Doubles b, Doubles c) { return INTRINSIC(fmadd_pd)(a, b, c); }
INLINE Floats min_floats(Floats a, Floats b) { return INTRINSIC(min_ps)(a, b); }
INLINE Floats max_floats(Floats a, Floats b) { return INTRINSIC(max_ps)(a, b); }
INLINE Floats sqrt_floats(Floats values) { return INTRINSIC(sqrt_ps)(values); }

INLINE Floats gather_floats(const float* table, Words places) {
    return BY_WIDTH(_mm256_i32gather_ps(table, (Integers)places, 4), _mm512_i32gather_ps((Integers)places, table, 4));
}

INLINE Bytes look_up(const uint8_t* table, Bytes nibbles) {
    const Integers repeated = BY_WIDTH(_mm256_broadcastsi128_si256, _mm512_broadcast_i32x4)(_mm_loadu_si128((const void*)table));
    return (Bytes)INTRINSIC(shuffle_epi8)(repeated, (Integers)nibbles);
}

INLINE Floats permute_floats(Floats table, Words places) {
    return BY_WIDTH(_mm256_permutevar8x32_ps(table, (Integers)places), _mm512_permutexvar_ps((Integers)places, table));
}

INLINE Words shift_right(Words words, Words bits) { return (Words)INTRINSIC(srlv_epi32)((Integers)words, (Integers)bits); }

INLINE unsigned lanes_below(Floats values, float limit) {
    return BY_WIDTH((unsigned)_mm256_movemask_ps(_mm256_cmp_ps(values, all_floats(limit), _CMP_LT_OQ)),
                    _mm512_cmp_ps_mask(values, all_floats(limit), _CMP_LT_OQ));
}

INLINE Words add_quad_products(Words sums, Words a, Words b) {
    return sums + (Words)INTRINSIC(madd_epi16)(INTRINSIC(maddubs_epi16)((Integers)a, (Integers)b), INTRINSIC(set1_epi16)(1));
}

// The rest are for the covariance alone.

// LANES values of any format, each of which float32 holds exactly.
INLINE Floats load_values(const char* at, Format format) {
#define HALVES BY_WIDTH(_mm_loadu_si128, _mm256_loadu_si256)((const void*)at)
#define BYTES BY_WIDTH(_mm_loadl_epi64, _mm_loadu_si128)((const void*)at)
    switch (format) {
        case FLOAT16: return INTRINSIC(cvtph_ps)(HALVES);
        case BFLOAT16: return (Floats)((Words)INTRINSIC(cvtepu16_epi32)(HALVES) << 16);
        case UINT8: return INTRINSIC(cvtepi32_ps)(INTRINSIC(cvtepu8_epi32)(BYTES));
        case INT8: return INTRINSIC(cvtepi32_ps)(INTRINSIC(cvtepi8_epi32)(BYTES));
        default: return load_floats(at);
    }
}

#define HALF_OF BY_WIDTH(_mm256_extractf128_ps, _mm512_extractf32x8_ps)
INLINE Doubles low_doubles(Floats values) { return INTRINSIC(cvtps_pd)(HALF_OF(values, 0)); }
INLINE Doubles high_doubles(Floats values) { return INTRINSIC(cvtps_pd)(HALF_OF(values, 1)); }

// HALF floats, or int32s, from memory.
INLINE Doubles widen_floats(const void* at) { return INTRINSIC(cvtps_pd)(BY_WIDTH(_mm_loadu_ps, _mm256_loadu_ps)(at)); }
INLINE Doubles widen_words(const void* at) {
    return INTRINSIC(cvtepi32_pd)(BY_WIDTH(_mm_loadu_si128, _mm256_loadu_si256)(at));
}

INLINE Words round_to_words(Floats values) { return (Words)INTRINSIC(cvtps_epi32)(values); }

// The pair of int16s in each word of `a`, times the pair in `b`, added to `sums`.
INLINE Words add_pair_products(Words sums, Words a, Words b) {
#ifdef HAS_VNNI
    return (Words)INTRINSIC(dpwssd_epi32)((Integers)sums, (Integers)a, (Integers)b);
#else
    return sums + (Words)INTRINSIC(madd_epi16)((Integers)a, (Integers)b);
#endif
}

// The compiler may not move arithmetic on this vector across here.
#define PIN(vector) __asm__("" : "+v"(vector))
