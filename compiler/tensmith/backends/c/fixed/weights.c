/* The weights file: a header, and then each constant at a multiple of 64 bytes. */

typedef struct {
    char magic[8];
    uint32_t version, crc; /* the CRC-32 of all after the header */
    uint64_t code;         /* a digest of the source that the constants were laid out for */
    char zeros[40];
} weights_header;

/* As zlib's, eight bytes a step. */
static uint32_t crc_of(const unsigned char *data, size_t bytes) {
    uint32_t table[8][256], crc = 0xFFFFFFFF;
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t x = byte;
        for (int bit = 0; bit < 64; bit++) table[bit / 8][byte] = x = x >> 1 ^ (x & 1) * 0xEDB88320;
    }
    for (; bytes; data += 8, bytes -= 8) {
        uint64_t x;
        memcpy(&x, data, 8);
        x ^= crc;
        crc = table[7][x & 255] ^ table[6][x >> 8 & 255] ^ table[5][x >> 16 & 255] ^
              table[4][x >> 24 & 255] ^ table[3][x >> 32 & 255] ^ table[2][x >> 40 & 255] ^
              table[1][x >> 48 & 255] ^ table[0][x >> 56];
    }
    return ~crc;
}

static void check_weights(program_error *error, const char *file, size_t bytes) {
    const program_status bad = PROGRAM_BAD_WEIGHTS;
    weights_header header;
    if (bytes < sizeof header || memcmp(file, "\x89TSW\r\n\x1a\n", 8)) {
        fail(error, bad, "these are no weights that Tensmith wrote");
        return;
    }
    memcpy(&header, file, sizeof header);
    if (header.version != WEIGHTS_VERSION)
        fail(error, bad, "the weights have version %lu, and this code reads version %d",
             (unsigned long)header.version, WEIGHTS_VERSION);
    else if (header.code != CODE_DIGEST)
        fail(error, bad, "the weights were written for other code: emit both again");
    else if (memcmp(header.zeros, (const char[sizeof header.zeros]){0}, sizeof header.zeros))
        fail(error, bad, "the weights are damaged: their header does not end in zeros");
    else if (bytes != WEIGHTS_BYTES)
        fail(error, bad, "the weights are too %s", bytes < WEIGHTS_BYTES ? "short" : "long");
    else if (header.crc != crc_of((const unsigned char *)file + sizeof header, bytes - sizeof header))
        fail(error, bad, "the weights are damaged: their checksum is wrong");
}

/* Gives how many bytes it read, which is one too many from a file that is too long. */
static size_t read_weights(program_error *error, const char *path, block *into) {
    size_t bytes = 0;
    FILE *file = fopen(path, "rb");
    if (file && reserve(error, into, WEIGHTS_BYTES + 1))
        bytes = fread(into->data, 1, (size_t)WEIGHTS_BYTES + 1, file);
    if (!file || ferror(file)) fail(error, PROGRAM_BAD_WEIGHTS, "cannot read %s", path);
    if (file) fclose(file);
    return bytes;
}
