/* The compiled pass over blocks of JSON lines. `compiled.py` is its only caller.
 *
 * It accepts only what is ordinary, and returns None for a block with any other line. The plain
 * path then reads that block, so it alone decides what an odd or damaged line means.
 *
 * Every `skip_` function takes the first byte of something and the end of its line, and returns
 * the first byte after it, or NULL if it is not ordinary. None reads at or past `end`.
 */
#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Every x86-64 processor has SSE2. Others use the plain loop that follows each vector loop. */
#if defined(__SSE2__) && !defined(RP2_PLAIN_LOOPS)
#define VECTORS 1
#include <emmintrin.h>
#endif

typedef const unsigned char *Place;
/* Where a JSON value lies in its block. It is empty for null, and for an absent value. */
typedef struct { int32_t start, stop; } Span;
typedef struct { Place text; Py_ssize_t size; } Name;

enum { MOST_DEPTH = 16, MOST_NAMES = 64, LONGEST_NUMBER = 40, MOST_EXACT_DIGITS = 15 };

#define AT(p, character) ((p) < end && *(p) == (character))
#define AT_DIGIT(p) ((p) < end && (unsigned)(*(p) - '0') < 10)

/* Checking JSON */

/* The first quote, backslash, control character or byte outside ASCII, or else `end`. */
static inline Place next_special(Place p, Place end) {
#ifdef VECTORS
    for (; end - p >= 16; p += 16) {
        __m128i bytes = _mm_loadu_si128((const __m128i *)p);
        /* The comparison is signed, so bytes outside ASCII count as less than a space. */
        __m128i found = _mm_cmplt_epi8(bytes, _mm_set1_epi8(' '));
        found = _mm_or_si128(found, _mm_cmpeq_epi8(bytes, _mm_set1_epi8('"')));
        found = _mm_or_si128(found, _mm_cmpeq_epi8(bytes, _mm_set1_epi8('\\')));
        int mask = _mm_movemask_epi8(found);
        if (mask) return p + __builtin_ctz(mask);
    }
#endif
    while (p < end && *p >= ' ' && *p < 0x80 && *p != '"' && *p != '\\') p++;
    return p;
}

static inline Place skip_blanks(Place p, Place end) {
    while (p < end && (*p == ' ' || *p == '\t' || *p == '\r')) p++;
    return p;
}

static inline Place skip_word(Place p, Place end, const char *word) {
    Py_ssize_t size = strlen(word);
    return end - p >= size && !memcmp(p, word, size) ? p + size : NULL;
}

/* One character of valid UTF-8 outside ASCII: not overlong, no surrogate, at most U+10FFFF. */
static inline Place skip_character(Place p, Place end) {
    unsigned lead = *p, size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    if (lead < 0xC2 || lead > 0xF4 || end - p < size) return NULL;
    unsigned low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    if (p[1] < low || p[1] > high) return NULL;
    for (unsigned n = 2; n < size; n++)
        if ((p[n] & 0xC0) != 0x80) return NULL;
    return p + size;
}

/* The value of \uXXXX, or -1. */
static inline int32_t code_unit(Place p, Place end) {
    if (end - p < 6 || p[0] != '\\' || p[1] != 'u') return -1;
    int32_t unit = 0;
    for (int n = 2; n < 6; n++) {
        unsigned digit = p[n] - '0', letter = (p[n] | 0x20) - 'a';
        if (digit >= 10 && letter >= 6) return -1;
        unit = unit << 4 | (digit < 10 ? digit : letter + 10);
    }
    return unit;
}

/* One escape, or a pair of them for a character past U+FFFF. A lone surrogate is not ordinary. */
static inline Place skip_escape(Place p, Place end, int32_t *point) {
    static const char MEANINGS[256] = {
        ['"'] = '"', ['\\'] = '\\', ['/'] = '/', ['b'] = '\b',
        ['f'] = '\f', ['n'] = '\n', ['r'] = '\r', ['t'] = '\t',
    };
    if (end - p >= 2 && (*point = MEANINGS[p[1]])) return p + 2;
    if ((*point = code_unit(p, end)) < 0) return NULL;
    if (*point < 0xD800 || *point > 0xDFFF) return p + 6;
    int32_t second = code_unit(p + 6, end);
    if (*point > 0xDBFF || second < 0xDC00 || second > 0xDFFF) return NULL;
    *point = 0x10000 + ((*point & 0x3FF) << 10 | (second & 0x3FF));
    return p + 12;
}

static Place skip_string(Place p, Place end) {
    if (!AT(p, '"')) return NULL;
    int32_t point;
    for (p++; p && (p = next_special(p, end)) < end;) {
        if (*p == '"') return p + 1;
        p = *p == '\\' ? skip_escape(p, end, &point) : skip_character(p, end);
    }
    return NULL;
}

static inline Place skip_digits(Place p, Place end) {
    if (!AT_DIGIT(p)) return NULL;
    do p++;
    while (AT_DIGIT(p));
    return p;
}

static inline Place skip_integer(Place p, Place end) {
    p += AT(p, '-');
    return AT(p, '0') ? p + 1 : skip_digits(p, end);
}

/* An ordinary number is short, and has at most two digits in its exponent, so it is finite. */
static inline Place skip_number(Place start, Place end) {
    Place p = skip_integer(start, end);
    if (p && AT(p, '.')) p = skip_digits(p + 1, end);
    if (p && p < end && (*p | 0x20) == 'e') {
        Place digits = p + 1 + (AT(p + 1, '+') || AT(p + 1, '-'));
        if ((p = skip_digits(digits, end)) && p - digits > 2) return NULL;
    }
    return p && p - start <= LONGEST_NUMBER ? p : NULL;
}

/* A key of plain ASCII with its colon. Returns the first byte of the value. */
static inline Place skip_key(Place p, Place end, Name *key) {
    if (!AT(p, '"')) return NULL;
    key->text = p + 1;
    p = next_special(key->text, end);
    key->size = p - key->text;
    if (!AT(p, '"')) return NULL;
    p = skip_blanks(p + 1, end);
    return AT(p, ':') ? skip_blanks(p + 1, end) : NULL;
}

/* After an item: the first byte of the next or, with `*is_last` set, the byte after `closer`. */
static inline Place skip_separator(Place p, Place end, char closer, int *is_last) {
    if (!p) return NULL;
    p = skip_blanks(p, end);
    if ((*is_last = AT(p, closer))) return p + 1;
    return AT(p, ',') ? skip_blanks(p + 1, end) : NULL;
}

static Place skip_value(Place p, Place end, int depth) {
    if (p >= end) return NULL;
    switch (*p) {
    case '"': return skip_string(p, end);
    case 'n': return skip_word(p, end, "null");
    case 't': return skip_word(p, end, "true");
    case 'f': return skip_word(p, end, "false");
    case '[': case '{': break;
    default: return skip_number(p, end);
    }
    char closer = *p == '[' ? ']' : '}';
    p = skip_blanks(p + 1, end);
    if (depth >= MOST_DEPTH) return NULL;
    if (AT(p, closer)) return p + 1;
    Name key;
    for (int is_last = 0; p && !is_last; p = skip_separator(p, end, closer, &is_last)) {
        if (closer == '}' && !(p = skip_key(p, end, &key))) return NULL;
        /* Most values are numbers in lists, and this saves a call for each. */
        p = AT_DIGIT(p) ? skip_number(p, end) : skip_value(p, end, depth + 1);
    }
    return p;
}

/* Lines */

typedef struct {
    Place block;
    Name names[MOST_NAMES];
    int count;
    Name kinds;      /* of documents: a letter for each name */
    Name id_prefix;  /* of signals */
    int checks_all;  /* of signals: whether those that are not wanted must be valid JSON too */
} Scan;

static inline int is_named(Name key, Name name) {
    return key.size == name.size && !memcmp(key.text, name.text, key.size);
}

#define NAME(literal) ((Name){(Place)literal, sizeof literal - 1})

static inline int place_of(Name key, const Scan *scan) {
    for (int n = 0; n < scan->count; n++)
        if (is_named(key, scan->names[n])) return n;
    return -1;
}

static inline Span span_of(const Scan *scan, Place start, Place stop) {
    if (*start == 'n') return (Span){0, 0};
    return (Span){(int32_t)(start - scan->block), (int32_t)(stop - scan->block)};
}

/* The kinds are s for a string, i for an integer, f for any number and l for a list. Each may be
 * null too. S is a string that must be there. */
static Place skip_field(Place p, Place end, char kind) {
    if (kind != 'S' && AT(p, 'n')) return skip_word(p, end, "null");
    if (kind == 'S' || kind == 's') return skip_string(p, end);
    if (kind == 'f') return skip_number(p, end);
    if (kind == 'l') return AT(p, '[') ? skip_value(p, end, 0) : NULL;
    Place stop = skip_integer(p, end);
    return stop && stop - p <= MOST_EXACT_DIGITS ? stop : NULL;
}

/* Sets a span for each name. Returns whether the line is an ordinary document. */
static int scan_document(const Scan *scan, Place p, Place end, Span *spans) {
    if (!AT(p, '{')) return 0;
    p = skip_blanks(p + 1, end);
    Name key;
    for (int is_last = 0; !is_last;) {
        Place value = skip_key(p, end, &key);
        if (!value) return 0;
        int n = place_of(key, scan);
        p = n < 0 ? skip_value(value, end, 0) : skip_field(value, end, scan->kinds.text[n]);
        if (p && n >= 0) spans[n] = span_of(scan, value, p);
        if (!(p = skip_separator(p, end, '}', &is_last))) return 0;
    }
    for (int n = 0; n < scan->count; n++)
        if (scan->kinds.text[n] == 'S' && !spans[n].stop) return 0;
    return skip_blanks(p, end) == end;
}

/* A map of signals as the producer writes it, at the end of its line: "name":[...],"name":[...]}}
 * A list holds no quote, so it ends just before the next one. What is inside it is not looked at,
 * which is most of the file. */
static Place jump_over_signals(const Scan *scan, Place p, Place end, Span *spans) {
    if (end - p < 4 || memcmp(end - 3, "]}}", 3)) return NULL;
    Name key;
    for (p++; p != end - 1;) {
        Place value = skip_key(p, end, &key);
        if (!value || value != key.text + key.size + 2 || !AT(value, '[')) return NULL;
        if (!(p = memchr(value, '"', end - value))) p = end - 1;
        else if (p[-1] != ',' || p[-2] != ']') return NULL;
        int n = place_of(key, scan);
        if (n >= 0) spans[n] = span_of(scan, value, p - 1);
    }
    return p;
}

/* Any map of valid JSON whose values are lists or null. */
static Place skip_signals(const Scan *scan, Place p, Place end, Span *spans) {
    p = skip_blanks(p + 1, end);
    Name key;
    for (int is_last = 0; p && !is_last; p = skip_separator(p, end, '}', &is_last)) {
        Place value = skip_key(p, end, &key);
        if (!value || !(p = skip_field(value, end, 'l'))) return NULL;
        int n = place_of(key, scan);
        if (n >= 0) spans[n] = span_of(scan, value, p);
    }
    return p;
}

/* An id of this shard: its prefix, then a row number with no leading zero. */
static Place skip_id(const Scan *scan, Place p, Place end, int32_t *row) {
    Name prefix = scan->id_prefix;
    if (!AT(p, '"') || end - ++p < prefix.size || memcmp(p, prefix.text, prefix.size)) return NULL;
    p += prefix.size;
    Place stop = AT_DIGIT(p) ? skip_integer(p, end) : NULL;
    if (!stop || stop - p > 9 || !AT(stop, '"')) return NULL;
    for (*row = 0; p < stop; p++) *row = *row * 10 + (*p - '0');
    return stop + 1;
}

/* Any value. Sets two spans: of its `url` and its `source_domain`, where those are strings. */
static Place skip_metadata(const Scan *scan, Place p, Place end, Span *spans) {
    spans[0] = spans[1] = (Span){0, 0};
    if (!AT(p, '{')) return skip_value(p, end, 0);
    p = skip_blanks(p + 1, end);
    if (AT(p, '}')) return p + 1;
    Name key;
    for (int is_last = 0; p && !is_last; p = skip_separator(p, end, '}', &is_last)) {
        Place value = skip_key(p, end, &key);
        if (!value || !(p = skip_value(value, end, 1))) return NULL;
        int n = is_named(key, NAME("url")) ? 0 : is_named(key, NAME("source_domain")) ? 1 : -1;
        if (n >= 0) spans[n] = *value == '"' ? span_of(scan, value, p) : (Span){0, 0};
    }
    return p;
}

/* Sets a span for each name, one for the whole map and two for the metadata. One more holds the
 * row's number in its `start`. Returns whether the line is ordinary. */
static int scan_signal_line(const Scan *scan, Place p, Place end, Span *spans) {
    Span *map = spans + scan->count, *metadata = map + 1, *row = map + 3;
    if (!AT(p, '{')) return 0;
    p = skip_blanks(p + 1, end);
    row->start = -1;
    Name key;
    for (int is_last = 0; !is_last;) {
        Place value = skip_key(p, end, &key);
        if (!value) return 0;
        if (is_named(key, NAME("id"))) {
            p = skip_id(scan, value, end, &row->start);
        } else if (is_named(key, NAME("quality_signals"))) {
            if (map->stop || !AT(value, '{')) return 0;
            int may_jump = !scan->checks_all && value == key.text + key.size + 2;
            if (!(p = may_jump ? jump_over_signals(scan, value, end, spans) : NULL)) {
                memset(spans, 0, scan->count * sizeof *spans);
                p = skip_signals(scan, value, end, spans);
            }
            if (p) *map = span_of(scan, value, p);
        } else if (is_named(key, NAME("metadata"))) {
            p = skip_metadata(scan, value, end, metadata);
        } else {
            p = skip_value(value, end, 0);
        }
        if (!(p = skip_separator(p, end, '}', &is_last))) return 0;
    }
    return row->start >= 0 && map->stop && skip_blanks(p, end) == end;
}

/* Values */

static inline unsigned char *put_character(unsigned char *out, int32_t point) {
    int size = point < 0x80 ? 1 : point < 0x800 ? 2 : point < 0x10000 ? 3 : 4;
    for (int n = size - 1; n > 0; n--, point >>= 6) out[n] = 0x80 | (point & 0x3F);
    out[0] = size == 1 ? point : (0xFF00 >> size | point) & 0xFF;
    return out + size;
}

/* Writes at most as many bytes as it reads. Returns NULL for a bad escape. */
static unsigned char *unescape(Place p, Place end, unsigned char *out) {
    int32_t point;
    for (;;) {
#ifdef VECTORS
        for (; end - p >= 16; p += 16, out += 16) {
            __m128i bytes = _mm_loadu_si128((const __m128i *)p);
            _mm_storeu_si128((__m128i *)out, bytes);
            int mask = _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8('\\')));
            if (mask) {
                p += __builtin_ctz(mask), out += __builtin_ctz(mask);
                break;
            }
        }
#endif
        while (p < end && *p != '\\') *out++ = *p++;
        if (p == end) return out;
        if (!(p = skip_escape(p, end, &point))) return NULL;
        out = put_character(out, point);
    }
}

/* Like `skip_number`, and gives the nearest double, or NaN for null. */
static inline Place read_number(Place p, Place end, double *value) {
    static const double POWERS[] = {1e0, 1e1, 1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                    1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15};
    *value = NAN;
    if (AT(p, 'n')) return skip_word(p, end, "null");
    Place stop = skip_number(p, end), point = NULL, q = p + AT(p, '-');
    if (!stop) return NULL;
    int64_t digits = 0;
    if (stop - q <= MOST_EXACT_DIGITS && FLT_EVAL_METHOD == 0) {
        for (; q < stop && (*q | 0x20) != 'e'; q++) {
            if (*q == '.') point = q;
            else digits = digits * 10 + (*q - '0');
        }
    }
    if (q == stop) {
        /* Both numbers are exact as doubles, so the division rounds correctly. */
        if (point) *value = (*p == '-' ? -1.0 : 1.0) * (digits / POWERS[stop - point - 1]);
        else *value = (double)(*p == '-' ? -digits : digits);
        return stop;
    }
    char copy[LONGEST_NUMBER + 1] = {0}, *parsed;
    memcpy(copy, p, stop - p);
    *value = strtod(copy, &parsed);
    return parsed - copy == stop - p ? stop : NULL; /* it stops early where decimals have a comma */
}

/* A list of [start, end, score]. Appends three doubles for each at `*out`. */
static int read_scores(Place p, Place end, double **out) {
    if (!AT(p, '[')) return 0;
    p = skip_blanks(p + 1, end);
    if (AT(p, ']')) return p + 1 == end;
    for (int is_last = 0; p && !is_last; p = skip_separator(p, end, ']', &is_last)) {
        if (!AT(p, '[')) return 0;
        p = skip_blanks(p + 1, end);
        double found[3];
        for (int n = 0, is_closed = 0; n < 3; n++) {
            p = skip_separator(read_number(p, end, &found[n]), end, ']', &is_closed);
            if (!p || is_closed != (n == 2)) return 0;
        }
        memcpy(*out, found, sizeof found);
        *out += 3;
    }
    return p == end;
}

/* Comparing a document with its signals */

/* The size of a JSON string up to its first question mark, or else up to its closing quote. */
static inline Py_ssize_t size_before_query(Name url) {
    Place query = memchr(url.text, '?', url.size);
    return query ? query - url.text : url.size - 1;
}

/* Whether the signals spell the document's URL as it does, and have its length as `ccnet_length`. */
static int agree(Name url, Name length, Name signals_url, Name ccnet_length) {
    if (!url.size || !length.size || !signals_url.size) return 0;
    Py_ssize_t size = size_before_query(url);
    if (size != size_before_query(signals_url) || memcmp(url.text, signals_url.text, size)) return 0;
    /* The shortest score takes 8 bytes, so a list of this size has at most as many as fit here. */
    double expected, scores[3 * 8], *out = scores;
    return ccnet_length.size < 8 * 8 &&
           read_scores(ccnet_length.text, ccnet_length.text + ccnet_length.size, &out) &&
           out > scores && read_number(length.text, length.text + length.size, &expected) &&
           scores[2] == expected;
}

/* Python's side. Each function releases the GIL while it works. */

typedef int (*LineScanner)(const Scan *, Place, Place, Span *);

static int take_names(Scan *scan, PyObject *names) {
    Py_ssize_t count = PyTuple_Size(names);
    if (count > MOST_NAMES) return PyErr_SetString(PyExc_ValueError, "too many names"), 0;
    for (scan->count = 0; scan->count < count; scan->count++) {
        Name *name = &scan->names[scan->count];
        PyObject *item = PyTuple_GetItem(names, scan->count);
        if (!(name->text = (Place)PyUnicode_AsUTF8AndSize(item, &name->size))) return 0;
    }
    return 1;
}

/* `width` spans for each line of the block, as bytes, or None. */
static PyObject *scan_lines(Scan *scan, Py_buffer *block, LineScanner scan_line, int width) {
    Place p = scan->block = block->buf, end = p + block->len;
    Span *spans = NULL;
    size_t used = 0, room = 0;
    int is_ordinary = block->len <= INT32_MAX, has_memory = 1;
    Py_BEGIN_ALLOW_THREADS
    while (is_ordinary && p < end) {
        if (used + width > room) {
            Span *larger = realloc(spans, (room = 2 * room + 1024 * width) * sizeof *spans);
            if (!(has_memory = larger != NULL)) break;
            spans = larger;
        }
        Place line_end = memchr(p, '\n', end - p);
        memset(spans + used, 0, width * sizeof *spans);
        is_ordinary = scan_line(scan, p, line_end ? line_end : end, spans + used);
        used += width;
        p = line_end ? line_end + 1 : end;
    }
    Py_END_ALLOW_THREADS
    PyObject *result = !has_memory ? PyErr_NoMemory()
                       : is_ordinary ? PyBytes_FromStringAndSize((char *)spans, used * sizeof *spans)
                                     : Py_NewRef(Py_None);
    free(spans);
    return result;
}

static PyObject *documents(PyObject *module, PyObject *arguments) {
    Scan scan;
    Py_buffer block;
    PyObject *names, *result = NULL;
    if (!PyArg_ParseTuple(arguments, "y*O!s#", &block, &PyTuple_Type, &names, &scan.kinds.text,
                          &scan.kinds.size))
        return NULL;
    if (!scan.kinds.size || scan.kinds.size != PyTuple_Size(names))
        PyErr_SetString(PyExc_ValueError, "each name needs a kind");
    else if (take_names(&scan, names))
        result = scan_lines(&scan, &block, scan_document, scan.count);
    PyBuffer_Release(&block);
    return result;
}

static PyObject *signals(PyObject *module, PyObject *arguments) {
    Scan scan;
    Py_buffer block;
    PyObject *names, *result = NULL;
    if (!PyArg_ParseTuple(arguments, "y*O!s#p", &block, &PyTuple_Type, &names,
                          &scan.id_prefix.text, &scan.id_prefix.size, &scan.checks_all))
        return NULL;
    if (take_names(&scan, names))
        result = scan_lines(&scan, &block, scan_signal_line, scan.count + 4);
    PyBuffer_Release(&block);
    return result;
}

/* The other functions each take a block, spans of it, and two buffers to fill: one for the values,
 * and one that gets an int32 for where each span's values end. They return whether they could. */
typedef struct { Py_buffer block, spans, values, ends; } Buffers;
/* Writes one span's values at `out`, and returns the byte after them, or NULL. */
typedef unsigned char *(*Converter)(Place start, Place stop, unsigned char *out);

/* A converter writes at most `each + growth * (bytes of the span)` bytes. */
static PyObject *convert(PyObject *arguments, Converter converter, int item, int each, int growth) {
    Buffers b;
    if (!PyArg_ParseTuple(arguments, "y*y*w*w*", &b.block, &b.spans, &b.values, &b.ends))
        return NULL;
    Py_ssize_t count = b.spans.len / sizeof(Span);
    unsigned char *first = b.values.buf, *out = first;
    int is_done = b.ends.len >= count * (Py_ssize_t)sizeof(int32_t) &&
                  (uintptr_t)first % item == 0 && b.values.len / item <= INT32_MAX;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t n = 0; is_done && n < count; n++) {
        Span span;
        memcpy(&span, (Place)b.spans.buf + n * sizeof span, sizeof span);
        int64_t size = (int64_t)span.stop - span.start;
        is_done = span.start >= 0 && size >= 0 && span.stop <= b.block.len &&
                  each + growth * size <= b.values.len - (out - first) &&
                  (out = converter((Place)b.block.buf + span.start,
                                   (Place)b.block.buf + span.stop, out));
        int32_t items = is_done ? (int32_t)((out - first) / item) : 0;
        memcpy((char *)b.ends.buf + n * sizeof items, &items, sizeof items);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&b.block), PyBuffer_Release(&b.spans);
    PyBuffer_Release(&b.values), PyBuffer_Release(&b.ends);
    return PyBool_FromLong(is_done);
}

static unsigned char *to_copy(Place start, Place stop, unsigned char *out) {
    if (start < stop) memcpy(out, start, stop - start);
    return out + (stop - start);
}

static unsigned char *to_text(Place start, Place stop, unsigned char *out) {
    return stop - start < 2 ? out : unescape(start + 1, stop - 1, out);
}

static unsigned char *to_number(Place start, Place stop, unsigned char *out) {
    double *value = (double *)out;
    *value = NAN;
    return start == stop || read_number(start, stop, value) == stop ? out + sizeof *value : NULL;
}

static unsigned char *to_scores(Place start, Place stop, unsigned char *out) {
    double *values = (double *)out;
    return start == stop || read_scores(start, stop, &values) ? (unsigned char *)values : NULL;
}

static PyObject *copies(PyObject *module, PyObject *arguments) {
    return convert(arguments, to_copy, 1, 0, 1);
}

static PyObject *texts(PyObject *module, PyObject *arguments) {
    return convert(arguments, to_text, 1, 0, 1);
}

static PyObject *numbers(PyObject *module, PyObject *arguments) {
    return convert(arguments, to_number, sizeof(double), sizeof(double), 0);
}

static PyObject *scores(PyObject *module, PyObject *arguments) {
    /* The shortest score, "[0,0,0]" with the byte before it, is 8 bytes and gives 24. */
    return convert(arguments, to_scores, sizeof(double), 0, 3);
}

/* The value at span number n. One that does not lie in the block is empty. */
static Name value_at(const Py_buffer *block, const Py_buffer *spans, Py_ssize_t n) {
    Span span;
    memcpy(&span, (Place)spans->buf + n * sizeof span, sizeof span);
    if (span.start < 0 || span.stop < span.start || span.stop > block->len) span = (Span){0, 0};
    return (Name){(Place)block->buf + span.start, span.stop - span.start};
}

static PyObject *agreeing(PyObject *module, PyObject *arguments) {
    Py_buffer documents, document_spans, signals, signal_spans;
    if (!PyArg_ParseTuple(arguments, "y*y*y*y*", &documents, &document_spans, &signals,
                          &signal_spans))
        return NULL;
    Py_ssize_t count = Py_MIN(document_spans.len, signal_spans.len) / (2 * sizeof(Span));
    PyObject *result = PyBytes_FromStringAndSize(NULL, count);
    char *marks = result ? PyBytes_AsString(result) : NULL;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t n = 0; marks && n < count; n++)
        marks[n] = agree(value_at(&documents, &document_spans, 2 * n),
                         value_at(&documents, &document_spans, 2 * n + 1),
                         value_at(&signals, &signal_spans, 2 * n),
                         value_at(&signals, &signal_spans, 2 * n + 1));
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&documents), PyBuffer_Release(&document_spans);
    PyBuffer_Release(&signals), PyBuffer_Release(&signal_spans);
    return result;
}

static PyMethodDef FUNCTIONS[] = {
    {"documents", documents, METH_VARARGS, "(block, names, kinds): the spans of each line's fields."},
    {"signals", signals, METH_VARARGS, "(block, names, id_prefix, checks_all): each line's spans."},
    {"copies", copies, METH_VARARGS, "(block, spans, values, ends): the bytes as they are."},
    {"texts", texts, METH_VARARGS, "(block, spans, values, ends): JSON strings as UTF-8."},
    {"numbers", numbers, METH_VARARGS, "(block, spans, values, ends): a double for each span."},
    {"scores", scores, METH_VARARGS, "(block, spans, values, ends): three doubles for each score."},
    {"agreeing", agreeing, METH_VARARGS, "(block, spans, block, spans): a byte for each row."},
    {NULL},
};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_scan", NULL, 0, FUNCTIONS};

PyMODINIT_FUNC PyInit__scan(void) { return PyModuleDef_Init(&MODULE); }
