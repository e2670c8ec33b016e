/* Sums a folded fastText model's rows over texts. scoring.py has the same in Python, and says what
 * the arguments are. Both add the same rows in the same order, so they give the same bits. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define BASIS 2166136261u
#define WORDS_AT_ONCE 256
#define ROWS_AT_ONCE 512
#define MOST_WORD_NGRAMS 32
#define MOST_WIDTH 64

typedef struct {
    const uint64_t *slots;
    const float *table;
    uint64_t slot_count, slot_mask, words, buckets, reciprocal;
    Py_ssize_t width, word_ngrams, shortest, longest;
} Model;

/* The rows of one text. They are gathered before they are read, so that the reads overlap. */
typedef struct {
    uint64_t rows[ROWS_AT_ONCE];
    int waiting;
    int64_t count;
    double *sums;
    /* The hashes of the last 1, 2, 3... words. */
    uint64_t recent[MOST_WORD_NGRAMS];
    Py_ssize_t recent_count;
} Text;

/* The lower half is fastText's own hash, which takes each byte as signed. */
static inline uint64_t hash_on(uint64_t hash, uint8_t byte) {
    return (hash ^ (uint32_t)(int8_t)byte) * 16777619u;
}

static inline uint64_t key_of(uint64_t hash) {
    hash *= 0x9E3779B97F4A7C15u;
    return hash ^ (hash >> 32);
}

static inline uint64_t bucket_of(const Model *model, uint64_t hash) {
#ifdef __SIZEOF_INT128__
    /* Several times as fast as a division. The quotient is at most one too small. */
    uint64_t quotient = (uint64_t)(((unsigned __int128)hash * model->reciprocal) >> 64);
    uint64_t rest = hash - quotient * model->buckets;
    return rest >= model->buckets ? rest - model->buckets : rest;
#else
    return hash % model->buckets;
#endif
}

static void add_waiting(const Model *model, Text *text) {
    for (Py_ssize_t column = 0; column < model->width; column++) {
        double sum = text->sums[column];
        for (int n = 0; n < text->waiting; n++) sum += model->table[text->rows[n] + column];
        text->sums[column] = sum;
    }
    text->count += text->waiting;
    text->waiting = 0;
}

static inline void add_row(const Model *model, Text *text, uint64_t row) {
    row *= model->width;
    __builtin_prefetch(model->table + row);
    text->rows[text->waiting++] = row;
    if (text->waiting == ROWS_AT_ONCE) add_waiting(model, text);
}

/* The entry's number in the model's dictionary, or -1. */
static inline int64_t entry_of(const Model *model, uint64_t key) {
    uint64_t at = key & model->slot_mask;
    /* Most entries are in one of two slots, and this chooses between those with no branch. */
    at += (model->slots[at] >> 32 != key >> 32) & (model->slots[at] != 0);
    for (; at < model->slot_count && model->slots[at]; at++)
        if (model->slots[at] >> 32 == key >> 32) return (int64_t)(uint32_t)model->slots[at] - 1;
    return -1;
}

/* A byte of the word between its angle brackets. */
static inline uint8_t bracketed(const uint8_t *word, Py_ssize_t length, Py_ssize_t at) {
    return at == 0 ? '<' : at > length ? '>' : word[at - 1];
}

static void add_character_ngrams(
    const Model *model, Text *text, const uint8_t *word, Py_ssize_t length
) {
    Py_ssize_t size = length + 2;
    for (Py_ssize_t first = 0; first < size; first++) {
        if ((bracketed(word, length, first) & 0xC0) == 0x80) continue;
        uint64_t hash = BASIS;
        for (Py_ssize_t at = first, n = 1; at < size && n <= model->longest; n++) {
            do hash = hash_on(hash, bracketed(word, length, at++));
            while (at < size && (bracketed(word, length, at) & 0xC0) == 0x80);
            if (n >= model->shortest && !(n == 1 && (first == 0 || at == size)))
                add_row(model, text, model->words + bucket_of(model, (uint32_t)hash));
        }
    }
}

/* Returns whether the word is fastText's mark for the end of a line, after which it reads no more. */
static inline int add_word(
    const Model *model, Text *text, const uint8_t *word, Py_ssize_t length, uint64_t hash
) {
    int64_t entry = entry_of(model, key_of(hash));
    int is_end = word[0] == '<' && length == 4 && !memcmp(word, "</s>", 4);
    if (entry >= (int64_t)model->words) return is_end; /* it is a label */
    if (entry >= 0) add_row(model, text, entry);
    else if (word[0] == '_' && length >= 9 && !memcmp(word, "__label__", 9)) return 0;
    if (model->longest && !is_end) add_character_ngrams(model, text, word, length);

    uint64_t own = (uint64_t)(int64_t)(int32_t)hash;
    for (Py_ssize_t n = text->recent_count; n > 0; n--) {
        text->recent[n] = text->recent[n - 1] * 116049371u + own;
        add_row(model, text, model->words + bucket_of(model, text->recent[n]));
    }
    text->recent[0] = own;
    text->recent_count += text->recent_count < model->word_ngrams - 1;
    return is_end;
}

/* The bytes of the line break that starts here, if it is one of the three beyond ASCII. */
static inline int wide_break(const uint8_t *at, const uint8_t *end) {
    if (at[0] == 0xC2) return end - at >= 2 && at[1] == 0x85 ? 2 : 0;
    return end - at >= 3 && at[0] == 0xE2 && at[1] == 0x80 && (at[2] | 1) == 0xA9 ? 3 : 0;
}

/* Whether these bytes are one character that Python's str.strip removes. */
static int is_space(const uint8_t *at, int size) {
    if (size == 1) return (at[0] >= 9 && at[0] <= 13) || (at[0] >= 0x1C && at[0] <= ' ');
    if (size == 2) return at[0] == 0xC2 && (at[1] == 0x85 || at[1] == 0xA0);
    if ((at[0] & 0xF0) != 0xE0) return 0;
    int code = (at[0] & 15) << 12 | (at[1] & 63) << 6 | (at[2] & 63);
    return code == 0x1680 || (code >= 0x2000 && code <= 0x200A) || code == 0x2028
        || code == 0x2029 || code == 0x202F || code == 0x205F || code == 0x3000;
}

static void strip(const uint8_t **start, const uint8_t **end) {
    for (int size = 1; size <= 3 && size <= *end - *start; size++)
        if (is_space(*start, size)) *start += size, size = 0;
    for (int size = 1; size <= 3 && size <= *end - *start; size++)
        if (is_space(*end - size, size)) *end -= size, size = 0;
}

enum { IN_WORD, BREAK, MAY_BE_WIDE_BREAK };
static const uint8_t KINDS[256] = {
    [0] = BREAK, ['\t'] = BREAK, ['\n'] = BREAK, ['\v'] = BREAK, ['\f'] = BREAK, ['\r'] = BREAK,
    [0x1C] = BREAK, [0x1D] = BREAK, [0x1E] = BREAK, [' '] = BREAK,
    [0xC2] = MAY_BE_WIDE_BREAK, [0xE2] = MAY_BE_WIDE_BREAK,
};

/* The first 8 bytes are hashed whatever the word's length, which the processor cannot predict. */
static inline uint64_t hash_of(const uint8_t *word, Py_ssize_t length, const uint8_t *text_end) {
    uint64_t after[9], hash = BASIS;
    Py_ssize_t done = 0;
    if (text_end - word >= 8) {
#pragma GCC unroll 8
        for (int n = 0; n < 8; n++) after[n + 1] = hash = hash_on(hash, word[n]);
        done = length < 8 ? length : 8;
        hash = after[done];
    }
    while (done < length) hash = hash_on(hash, word[done++]);
    return hash;
}

/* Sets a bit of `breaks` for each of 64 bytes that parts words. It reads 2 bytes more. It returns
 * 0 if the caller must go byte by byte: at a line break beyond ASCII, or without SSE2. */
static inline int find_breaks(const uint8_t *at, uint64_t *breaks) {
#ifdef __SSE2__
    uint64_t doubtful = *breaks = 0;
    for (int n = 0; n < 64; n += 16) {
        __m128i bytes = _mm_loadu_si128((const __m128i *)(at + n));
#define BITS_OF(one, other) ((uint64_t)_mm_movemask_epi8(_mm_cmpeq_epi8(one, other)) << n)
#define BITS_WHERE(byte) BITS_OF(bytes, _mm_set1_epi8((char)(byte)))
        *breaks |= BITS_WHERE(' ') | BITS_WHERE('\n');
        doubtful |= BITS_OF(bytes, _mm_min_epu8(bytes, _mm_set1_epi8(0x1E)));
        doubtful |= BITS_WHERE(0xC2) | BITS_WHERE(0xE2);
    }
    for (doubtful &= ~*breaks; doubtful; doubtful &= doubtful - 1) {
        int n = __builtin_ctzll(doubtful);
        if (wide_break(at + n, at + n + 3)) return 0;
        *breaks |= (uint64_t)(KINDS[at[n]] == BREAK) << n;
    }
    return 1;
#else
    return 0;
#endif
}

/* Notes where words start and end, in turn. Returns how many places that is. */
static inline size_t find_edges(const uint8_t **edges, const uint8_t *at, const uint8_t *end) {
    size_t count = 0;
    uint64_t was_break = 1, breaks;
    while (at < end && (count < 2 * WORDS_AT_ONCE - 64 || !was_break)) {
        if (end - at >= 66 && count < 2 * WORDS_AT_ONCE - 64 && find_breaks(at, &breaks)) {
            for (uint64_t rest = breaks ^ (breaks << 1 | was_break); rest; rest &= rest - 1)
                edges[count++] = at + __builtin_ctzll(rest);
            was_break = breaks >> 63, at += 64;
            continue;
        }
        int size = KINDS[*at] == MAY_BE_WIDE_BREAK ? wide_break(at, end) : KINDS[*at];
        edges[count] = at;
        count += (size > 0) ^ was_break;
        was_break = size > 0;
        at += size + !size;
    }
    if (!was_break) edges[count++] = end;
    return count;
}

static void add_text(const Model *model, Text *text, const uint8_t *at, const uint8_t *end) {
    uint64_t hashes[WORDS_AT_ONCE];
    const uint8_t *edges[2 * WORDS_AT_ONCE];
    strip(&at, &end);
    for (size_t count; (count = find_edges(edges, at, end) / 2); at = edges[2 * count - 1]) {
        for (size_t n = 0; n < count; n++) {
            hashes[n] = hash_of(edges[2 * n], edges[2 * n + 1] - edges[2 * n], end);
            __builtin_prefetch(model->slots + (key_of(hashes[n]) & model->slot_mask));
        }
        for (size_t n = 0; n < count; n++)
            if (add_word(model, text, edges[2 * n], edges[2 * n + 1] - edges[2 * n], hashes[n]))
                return;
    }
    const uint8_t *mark = (const uint8_t *)"</s>";
    add_word(model, text, mark, 4, hash_of(mark, 4, mark + 4));
}

static int is_sound(const Model *model, Py_ssize_t table_bytes) {
    int has_ngrams = model->word_ngrams > 1 || model->longest > 0;
    return model->width >= 1 && model->width <= MOST_WIDTH && model->word_ngrams >= 1
        && model->word_ngrams <= MOST_WORD_NGRAMS && model->longest >= 0
        && model->slot_mask < model->slot_count && (model->buckets || !has_ngrams)
        && model->words <= INT32_MAX && model->buckets <= INT32_MAX
        && (model->words + model->buckets) * model->width * sizeof(float) == (uint64_t)table_bytes;
}

static PyObject *sum_rows(PyObject *module, PyObject *arguments) {
    Py_buffer data, offsets, slots, table, sums, counts;
    unsigned long long slot_mask, words, buckets;
    Model model;
    if (!PyArg_ParseTuple(
            arguments, "y*y*y*y*KKKnnnnw*w*", &data, &offsets, &slots, &table, &slot_mask, &words,
            &buckets, &model.width, &model.word_ngrams, &model.shortest, &model.longest, &sums,
            &counts
        ))
        return NULL;
    model.slots = slots.buf, model.table = table.buf, model.slot_count = slots.len / 8;
    model.slot_mask = slot_mask, model.words = words, model.buckets = buckets;
    model.reciprocal = buckets ? UINT64_MAX / buckets : 0;
    const int64_t *ends = offsets.buf;
    Py_ssize_t texts = counts.len / 8;
    int fits = is_sound(&model, table.len) && offsets.len == 8 * (texts + 1)
        && sums.len == 8 * texts * model.width;
    for (Py_ssize_t n = 0; fits && n < texts; n++)
        fits = ends[n] >= 0 && ends[n] <= ends[n + 1] && ends[n + 1] <= data.len;
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t n = 0; n < texts; n++) {
            Text text;
            text.waiting = 0, text.count = 0, text.recent_count = 0;
            text.sums = (double *)sums.buf + n * model.width;
            add_text(&model, &text, (uint8_t *)data.buf + ends[n], (uint8_t *)data.buf + ends[n + 1]);
            add_waiting(&model, &text);
            ((int64_t *)counts.buf)[n] = text.count;
        }
        Py_END_ALLOW_THREADS
    } else {
        PyErr_SetString(PyExc_ValueError, "the arrays do not fit the model's sizes");
    }
    Py_buffer *held[] = {&data, &offsets, &slots, &table, &sums, &counts};
    for (int n = 0; n < 6; n++) PyBuffer_Release(held[n]);
    return fits ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef METHODS[] = {{"sum_rows", sum_rows, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_score", NULL, 0, METHODS};

PyMODINIT_FUNC PyInit__score(void) { return PyModule_Create(&MODULE); }
