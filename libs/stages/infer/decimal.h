/* Writes a float as JSON, faster than printf, whose "%.9g" takes nearly as long for ten scores as a
 * small model takes to compute them. */
#ifndef DECIMAL_H
#define DECIMAL_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#define DIGITS 9 /* with which any float reads back the same */

/* Writes the digits of a positive number, and returns the power of ten of the first digit. The
 * scaling errs by under 1e-5 of the last digit, so only a near tie can be rounded the other way. */
static inline int decimal_digits(double number, char digits[DIGITS])
{
    int power = DIGITS - 1;
    for (; number < 1e4; power -= 4)
        number *= 1e4;
    for (; number < 1e8; power--)
        number *= 10;
    for (; number >= 1e9 - 0.5; power++)
        number /= 10;
    uint32_t whole = (uint32_t)(number + 0x1p52 - 0x1p52); /* rounds to nearest, ties to even */
    for (int n = DIGITS; n--; whole /= 10)
        digits[n] = (char)('0' + whole % 10);
    return power;
}

/* Writes up to 15 bytes in the form of "%.9g", or `null`, and returns their end. */
static inline char *decimal_put(char *to, float number)
{
    if (!isfinite(number))
        return (char *)memcpy(to, "null", 4) + 4;
    if (signbit(number))
        *to++ = '-';
    char digits[DIGITS] = "0";
    int power = number ? decimal_digits(fabsf(number), digits) : 0;
    int count = number ? DIGITS : 1; /* digits to write, without trailing zeros */
    while (count > 1 && digits[count - 1] == '0')
        count--;
    int exponent = power < -4 || power >= DIGITS ? power : 0;
    int units = power - exponent; /* the index of the digit before the point; negative below 1 */
    for (int n = units < 0 ? units : 0; n < count || n <= units; n++) {
        if (n == units + 1)
            *to++ = '.';
        *to++ = n < 0 ? '0' : digits[n];
    }
    if (exponent) {
        int size = exponent < 0 ? -exponent : exponent;
        memcpy(to, exponent < 0 ? "e-" : "e+", 2);
        to[2] = (char)('0' + size / 10);
        to[3] = (char)('0' + size % 10);
        to += 4;
    }
    return to;
}

#endif
