/* A hash table of records that hold their own entries. Keys are random, or count upwards. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define WS_BUCKETS 1024

typedef struct ws_entry {
    struct ws_entry *next;
    uint64_t key;
} ws_entry;

typedef struct {
    ws_entry *buckets[WS_BUCKETS];
    int size;
} ws_table;

static inline void *ws_table_find(const ws_table *table, uint64_t key) {
    ws_entry *entry = table->buckets[key % WS_BUCKETS];
    while (entry && entry->key != key) entry = entry->next;
    return entry;
}

static inline void ws_table_add(ws_table *table, ws_entry *entry, uint64_t key) {
    *entry = (ws_entry){table->buckets[key % WS_BUCKETS], key};
    table->buckets[key % WS_BUCKETS] = entry;
    table->size++;
}

static inline void ws_table_remove(ws_table *table, ws_entry *entry) {
    ws_entry **at = &table->buckets[entry->key % WS_BUCKETS];
    while (*at != entry) at = &(*at)->next;
    *at = entry->next;
    table->size--;
}

/* The entry after this one, or the first after NULL. */
static inline void *ws_table_next(const ws_table *table, const ws_entry *entry) {
    if (entry && entry->next) return entry->next;
    for (size_t i = entry ? entry->key % WS_BUCKETS + 1 : 0; table->size && i < WS_BUCKETS; i++)
        if (table->buckets[i]) return table->buckets[i];
    return NULL;
}

/* Visits records that begin with their entry. The body may remove the one that it is given, but no other. */
#define WS_EACH(type, name, table)                                                                                      \
    for (type *name = ws_table_next(table, NULL), *following;                                                           \
         name && (following = ws_table_next(table, (ws_entry *)name), 1); name = following)
