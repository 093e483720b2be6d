/* HTTP's dates (RFC 9110 section 5.6.7), as seconds since 1970. */
#ifndef HTTP_DATE_H
#define HTTP_DATE_H

#include <ctype.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define HTTP_DATE_SIZE 40
#define HTTP_MONTHS "JanFebMarAprMayJunJulAugSepOctNovDec"

static inline bool is_leap(unsigned year)
{
    return year % 4 == 0 && (year % 100 || year % 400 == 0);
}

/* Months count from 0. */
static inline unsigned days_in_month(unsigned month, unsigned year)
{
    if (month == 1)
        return is_leap(year) ? 29 : 28;
    /* The lengths alternate from January to July, and again from August. */
    return month % 7 % 2 ? 30 : 31;
}

static inline unsigned days_in_year(unsigned year)
{
    return is_leap(year) ? 366 : 365;
}

static inline void http_date_write(char text[HTTP_DATE_SIZE], uint64_t time)
{
    unsigned day = (unsigned)(time / 86400), second = time % 86400;
    unsigned weekday = day % 7; /* from Thursday, as 1 January 1970 was */
    unsigned year = 1970, month = 0;
    for (; day >= days_in_year(year); year++)
        day -= days_in_year(year);
    for (; day >= days_in_month(month, year); month++)
        day -= days_in_month(month, year);
    snprintf(text, HTTP_DATE_SIZE, "%.3s, %02u %.3s %u %02u:%02u:%02u GMT",
             &"ThuFriSatSunMonTueWed"[weekday * 3], day + 1, &HTTP_MONTHS[month * 3], year,
             second / 3600, second / 60 % 60, second % 60);
}

struct http_date {
    unsigned year, month, day, hour, minute, second;
};

/* The field of which this letter of a form stands for a digit, or NULL. */
static inline unsigned *http_date_field(struct http_date *date, char letter)
{
    switch (letter) {
    case 'y':
        return &date->year;
    case 'd':
    case 'D':
        return &date->day;
    case 'h':
        return &date->hour;
    case 'm':
        return &date->minute;
    case 's':
        return &date->second;
    default:
        return NULL;
    }
}

/* Reads `text` into `date`, if it has this form. In `form`, each of y, d, h, m and s stands for a
 * digit of that field, D for a digit of the day or a space, and b for a month's name. Other
 * characters stand for themselves. */
static inline bool http_date_match(const char *text, const char *form, struct http_date *date)
{
    *date = (struct http_date){0};
    for (; *form; form++, text++) {
        unsigned *field = http_date_field(date, *form);
        if (*form == 'b') {
            while (strncmp(text, &HTTP_MONTHS[date->month * 3], 3))
                if (++date->month == 12)
                    return false;
            text += 2;
        } else if (field && isdigit((uint8_t)*text)) {
            *field = *field * 10 + (unsigned)(*text - '0');
        } else if (*form == 'D') {
            if (*text != ' ')
                return false;
        } else if (field || *text != *form) {
            return false;
        }
    }
    return !*text;
}

/* Reads any of the three forms, and ignores the weekday. Returns false if `text` is no date. */
static inline bool http_date_read(const char *text, int64_t *time)
{
    struct http_date date;
    while (isalpha((uint8_t)*text))
        text++;
    if (http_date_match(text, ", dd-b-yy hh:mm:ss GMT", &date))
        date.year += date.year < 70 ? 2000 : 1900;
    else if (!http_date_match(text, ", dd b yyyy hh:mm:ss GMT", &date) &&
             !http_date_match(text, " b Dd hh:mm:ss yyyy", &date))
        return false;
    if (!date.year || !date.day || date.day > days_in_month(date.month, date.year) ||
        date.hour > 23 || date.minute > 59 || date.second > 60)
        return false;
    const int64_t years = date.year - 1, days_before_1970 = 719162;
    int64_t days = years * 365 + years / 4 - years / 100 + years / 400 - days_before_1970;
    for (unsigned month = 0; month < date.month; month++)
        days += days_in_month(month, date.year);
    *time = (((days + date.day - 1) * 24 + date.hour) * 60 + date.minute) * 60 + date.second;
    return true;
}

#endif
