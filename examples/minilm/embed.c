/* Embeds a sentence with an exported MiniLM: embed VOCABULARY SENTENCE

   It prints the 384 numbers of the embedding, one a line. README.md says how to build it. */
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { WIDTH = 384, MOST_TOKENS = 512, MOST_PIECES = 32000, LONGEST_PIECE = 64 };

static char pieces[MOST_PIECES][LONGEST_PIECE];
static int piece_count;

static int64_t ids[MOST_TOKENS], length;

static void fail(const char *what, int status) {
    fprintf(stderr, "embed: %s (status %d)\n", what, status);
    exit(1);
}

static void read_vocabulary(const char *path) {
    FILE *file = fopen(path, "r");
    if (!file) fail("cannot open the vocabulary", 0);
    while (piece_count < MOST_PIECES && fscanf(file, "%63s", pieces[piece_count]) == 1) piece_count++;
    fclose(file);
}

static int id_of(const char *piece) {
    for (int id = 0; id < piece_count; id++)
        if (!strcmp(pieces[id], piece)) return id;
    return -1;
}

static void add_token(int id) {
    if (length == MOST_TOKENS) fail("the sentence is too long", 0);
    ids[length++] = id;
}

/* WordPiece: takes the longest known piece of the word, and goes on with the rest. */
static void add_word(const char *word, int size) {
    int64_t before = length;
    for (int start = 0, end; start < size; start = end) {
        int id = -1;
        for (end = size; end > start; end--) {
            char piece[LONGEST_PIECE];
            int needed = snprintf(piece, sizeof piece, "%s%.*s", start ? "##" : "", end - start, word + start);
            if (needed < LONGEST_PIECE && (id = id_of(piece)) >= 0) break;
        }
        if (id < 0) {
            length = before;
            add_token(id_of("[UNK]"));
            return;
        }
        add_token(id);
    }
}

/* BERT's tokenizer, for ASCII: lower case, with each punctuation mark as a word of its own. */
static void tokenize(char *text) {
    for (char *c = text; *c; c++) {
        if ((unsigned char)*c > 127) fail("this example's tokenizer takes only ASCII", 0);
        *c = (char)tolower(*c);
    }
    add_token(id_of("[CLS]"));
    for (int size; *text; text += size) {
        for (size = 1; isalnum(text[0]) && isalnum(text[size]);) size++;
        if (isgraph(text[0])) add_word(text, size);
    }
    add_token(id_of("[SEP]"));
}

int main(int count, char **arguments) {
    if (count != 3) fail("usage: embed VOCABULARY SENTENCE", 0);
    read_vocabulary(arguments[1]);
    tokenize(arguments[2]);

    static int64_t mask[MOST_TOKENS], types[MOST_TOKENS];
    static float states[MOST_TOKENS][WIDTH];
    for (int k = 0; k < length; k++) mask[k] = 1;

    int status = model_load(NULL);
    if (status != FUSEWRIGHT_OK) fail("cannot load model.weights", status);
    status = model_run(ids, mask, types, states[0], 1, length, NULL);
    if (status != FUSEWRIGHT_OK) fail("the model failed", status);

    /* The embedding is the mean of the tokens' states, scaled to a length of 1. */
    double sums[WIDTH] = {0}, squares = 0;
    for (int j = 0; j < WIDTH; j++) {
        for (int k = 0; k < length; k++) sums[j] += states[k][j];
        squares += sums[j] * sums[j];
    }
    for (int j = 0; j < WIDTH; j++) printf("%.7f\n", sums[j] / sqrt(squares));
    return 0;
}
