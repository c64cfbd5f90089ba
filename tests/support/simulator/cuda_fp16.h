struct __half { unsigned short bits; };

inline float __half2float(__half half) {
    const int exponent = (half.bits >> 10) & 31, fraction = half.bits & 1023;
    const float size = exponent == 0    ? fraction * 0x1p-24f
                       : exponent == 31 ? __int_as_float(0x7f800000 | fraction << 13)
                                        : __int_as_float((exponent + 112) << 23 | fraction << 13);
    return half.bits & 0x8000 ? -size : size;
}
