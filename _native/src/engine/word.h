/* The watcher's word: memory that a GPU kernel, or anything else, changes without telling anybody. */
#pragma once

#include <linux/futex.h>
#include <stdint.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* It is looked at after a sixteenth of the time for which it has not changed, within these bounds. */
#define WS_WORD_MIN_NAP_NS 10000
#define WS_WORD_MAX_NAP_NS 2000000

/* The bits of a watcher's `calls`, on which it naps. */
enum { WS_WORD_STOP = 1, WS_WORD_WAKE = 2 };

static inline int64_t ws_word_read(const int64_t *word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }

static inline void ws_word_call(int *calls, int call) {
    if (!__atomic_fetch_or(calls, call, __ATOMIC_ACQ_REL)) syscall(SYS_futex, calls, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

/* Returns the word once it differs from `old`, or as it is when stopped. */
static inline int64_t ws_word_await(const int64_t *word, int64_t old, int *calls) {
    prctl(PR_SET_TIMERSLACK, 1000); /* The default of 50 us would outweigh the short naps. */
    for (int64_t nap_ns = WS_WORD_MIN_NAP_NS;; nap_ns += nap_ns < WS_WORD_MAX_NAP_NS ? nap_ns / 16 : 0) {
        int heard = __atomic_fetch_and(calls, ~WS_WORD_WAKE, __ATOMIC_ACQ_REL);
        int64_t value = ws_word_read(word);
        if (value != old || heard & WS_WORD_STOP) return value;
        if (heard) nap_ns = WS_WORD_MIN_NAP_NS;
        syscall(SYS_futex, calls, FUTEX_WAIT_PRIVATE, 0, &(struct timespec){0, nap_ns}, NULL, 0);
    }
}
