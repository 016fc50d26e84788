/* Chooses a codec by instruction set, and makes the digest's keys. */
#include "block.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are loaded as they lie in a patch");

static const ws_codec *const BEST_FIRST[] = {
#ifdef __x86_64__
    &ws_codec_avx512,
    &ws_codec_avx2,
#endif
    &ws_codec_portable,
    NULL,
};

const ws_codec *ws_active_codec = &ws_codec_portable;
_Alignas(LINE_BYTES) uint64_t ws_keys[WS_BLOCK_BYTES / 8];

const char *ws_delta_instruction_set(int index) {
    for (const ws_codec *const *codec = BEST_FIRST; *codec; codec++)
        if ((*codec)->supported() && index-- == 0) return (*codec)->name;
    return NULL;
}

bool ws_delta_use_instruction_set(const char *name) {
    for (const ws_codec *const *codec = BEST_FIRST; *codec; codec++) {
        if (strcmp((*codec)->name, name) == 0 && (*codec)->supported()) {
            ws_active_codec = *codec;
            ws_use_instruction_set(name);
            return true;
        }
    }
    return false;
}

__attribute__((constructor)) static void start(void) {
    for (uint64_t i = 0; i < WS_BLOCK_BYTES / 8; i++) ws_keys[i] = ws_mix(i * 0x9e3779b97f4a7c15);
    ws_delta_use_instruction_set(ws_delta_instruction_set(0));
}

uint16_t ws_runs[RUN_ORDERS][1 << RUN_BITS];

__attribute__((constructor)) static void list_runs(void) {
    for (int order = 0; order < RUN_ORDERS; order++) {
        for (int bits = 0; bits < 1 << RUN_BITS; bits++) {
            int ends = 0, length = 0, next;
            while (bits >> length && (next = length + 2 * __builtin_ctz(bits >> length) + 1 + order) <= RUN_BITS)
                ends |= 1 << ((length = next) - 1);
            ws_runs[order][bits] = 16 * ends + length;
        }
    }
}
