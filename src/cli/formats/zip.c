#include "cli/formats/zip.h"

#include "cli/console.h"

#include <limits.h>
#include <zlib.h>

enum {
    LOCAL_HEADER = 0x04034b50,
    DIRECTORY_HEADER = 0x02014b50,
    END_RECORD = 0x06054b50,
    END_RECORD_64 = 0x06064b50,
    END_LOCATOR_64 = 0x07064b50,
    END_RECORD_SIZE = 22,
    END_RECORD_64_SIZE = 56,
    END_LOCATOR_64_SIZE = 20,
    EXTRA_FIELD_64 = 1,
    VERSION_64 = 45,
    FLAG_ENCRYPTED = 1,
    FLAG_UTF8 = 1 << 11,
    METHOD_STORED = 0,
    METHOD_DEFLATED = 8,
    FIRST_DATE = 1 << 5 | 1, // 1980-01-01, so that equal tensors give equal files
    MOST_DEFLATE_RATIO = 1032,
};

static uint32_t update_crc(uint32_t crc, Bytes bytes) {
    return bytes.size ? (uint32_t)crc32_z(crc, bytes.data, bytes.size) : crc;
}

// ---- Reading ----

typedef struct {
    Bytes file;
    const char *path;
    size_t at;
} Reader;

_Noreturn static void die_of_damage(const char *path) { die("%s is truncated or damaged", path); }

static Bytes take(Reader *reader, size_t size) {
    if (reader->at > reader->file.size || size > reader->file.size - reader->at)
        die_of_damage(reader->path);
    reader->at += size;
    return (Bytes){(const char *)reader->file.data + reader->at - size, size};
}

static uint64_t take_number(Reader *reader, size_t size) {
    uint64_t number = 0;
    memcpy(&number, take(reader, size).data, size);
    return number;
}

static bool find_signature(Reader *reader, size_t at, uint32_t signature) {
    reader->at = at;
    return take_number(reader, 4) == signature;
}

static unsigned piece(size_t left) { return left < UINT_MAX ? (unsigned)left : UINT_MAX; }

static bool inflate_start(Bytes packed, Bytef *data, size_t size) {
    z_stream stream = {.next_in = (Bytef *)packed.data, .next_out = data};
    int result = inflateInit2(&stream, -MAX_WBITS);
    while (result == Z_OK && stream.total_out < size) {
        stream.avail_in = piece(packed.size - stream.total_in);
        stream.avail_out = piece(size - stream.total_out);
        result = inflate(&stream, Z_NO_FLUSH);
    }
    inflateEnd(&stream);
    return stream.total_out == size;
}

Bytes unpack_entry(const ZipEntry *entry, size_t most) {
    size_t size = most < entry->size ? most : entry->size;
    Bytes bytes = {entry->is_deflated ? arena_alloc_raw(command_arena, size) : entry->packed.data, size};
    if ((entry->is_deflated && !inflate_start(entry->packed, (Bytef *)bytes.data, size)) ||
        (size == entry->size && update_crc(0, bytes) != entry->crc))
        die_of_damage(entry->archive);
    return bytes;
}

// Replaces each number that overflowed 32 bits with its value from the entry's extra fields.
static void widen(Reader extra, uint64_t *const numbers[3]) {
    while (extra.at < extra.file.size) {
        uint64_t kind = take_number(&extra, 2);
        Reader field = {take(&extra, take_number(&extra, 2)), extra.path};
        for (int i = 0; kind == EXTRA_FIELD_64 && i < 3; i++)
            if (*numbers[i] == UINT32_MAX)
                *numbers[i] = take_number(&field, 8);
    }
}

static ZipEntry read_entry(Reader *directory) {
    take(directory, 4); // versions
    uint64_t flags = take_number(directory, 2), method = take_number(directory, 2);
    take(directory, 4); // time and date
    uint64_t crc = take_number(directory, 4), packed_size = take_number(directory, 4), size = take_number(directory, 4);
    size_t name_size = take_number(directory, 2), extra_size = take_number(directory, 2);
    size_t comment_size = take_number(directory, 2);
    take(directory, 8); // disk and attributes
    uint64_t offset = take_number(directory, 4);
    const char *name = (const char *)take(directory, name_size).data;
    widen((Reader){take(directory, extra_size), directory->path}, (uint64_t *[]){&size, &packed_size, &offset});
    take(directory, comment_size);
    if (flags & FLAG_ENCRYPTED || (method != METHOD_STORED && method != METHOD_DEFLATED))
        die("%s is encrypted, or compressed otherwise than NumPy does it", directory->path);

    Reader local = *directory;
    if (!find_signature(&local, offset, LOCAL_HEADER))
        die_of_damage(local.path);
    take(&local, 22); // what the directory has said already
    size_t local_name_size = take_number(&local, 2), local_extra_size = take_number(&local, 2);
    take(&local, local_name_size + local_extra_size);
    bool is_deflated = method == METHOD_DEFLATED;
    if (is_deflated ? size / MOST_DEFLATE_RATIO > packed_size : size != packed_size)
        die_of_damage(local.path);
    return (ZipEntry){
        copy_text(name, name + name_size), local.path, take(&local, packed_size), size, (uint32_t)crc, is_deflated};
}

static size_t find_directory(Reader reader) {
    size_t end = reader.file.size - END_RECORD_SIZE;
    while (!find_signature(&reader, end, END_RECORD))
        end--;
    take(&reader, 12); // disks, counts and size
    size_t offset = take_number(&reader, 4);
    if (end < END_LOCATOR_64_SIZE || !find_signature(&reader, end - END_LOCATOR_64_SIZE, END_LOCATOR_64))
        return offset;
    take(&reader, 4); // disk
    if (!find_signature(&reader, take_number(&reader, 8), END_RECORD_64))
        die_of_damage(reader.path);
    take(&reader, 44); // versions, disks, counts and sizes
    return take_number(&reader, 8);
}

bool is_zip(Bytes file) {
    Reader reader = {file};
    return file.size >= 4 && (find_signature(&reader, 0, LOCAL_HEADER) || find_signature(&reader, 0, END_RECORD));
}

ZipEntries read_zip(Bytes file, const char *path) {
    Reader reader = {file, path};
    reader.at = find_directory(reader);
    ZipEntries entries = {0};
    for (size_t packed = 0; take_number(&reader, 4) == DIRECTORY_HEADER;) {
        PUSH(entries, read_entry(&reader));
        // Entries that share their bytes could unpack to any size.
        packed += entries.items[entries.count - 1].packed.size;
        if (packed > file.size)
            die_of_damage(path);
    }
    return entries;
}

// ---- Writing: always in the 64-bit form, so that size makes no special case ----

typedef struct {
    Pieces pieces;
    uint64_t at;
} Writer;

static void put_piece(Writer *writer, Bytes piece) {
    PUSH(writer->pieces, piece);
    writer->at += piece.size;
}

static void put(Writer *writer, const void *data, size_t size) {
    put_piece(writer, (Bytes){arena_copy(command_arena, data, size), size});
}

static void put_number(Writer *writer, uint64_t number, size_t size) { put(writer, &number, size); }

static void put_header(Writer *writer, const NewZipEntry *entry, uint32_t crc, const uint64_t *offset_in_directory) {
    const uint64_t size = entry->head.size + entry->body.size;
    const uint64_t wide[] = {size, size, offset_in_directory ? *offset_in_directory : 0};
    size_t wide_size = (offset_in_directory ? 3 : 2) * sizeof wide[0];
    put_number(writer, offset_in_directory ? DIRECTORY_HEADER : LOCAL_HEADER, 4);
    if (offset_in_directory)
        put_number(writer, VERSION_64, 2);
    put(writer, (uint16_t[]){VERSION_64, FLAG_UTF8, METHOD_STORED, 0, FIRST_DATE}, 10);
    put(writer, (uint32_t[]){crc, UINT32_MAX, UINT32_MAX}, 12);
    put_number(writer, strlen(entry->name), 2);
    put_number(writer, 4 + wide_size, 2);
    if (offset_in_directory) {
        put(writer, (uint8_t[10]){0}, 10); // comment size, disk and attributes
        put_number(writer, UINT32_MAX, 4);
    }
    put(writer, entry->name, strlen(entry->name));
    put_number(writer, EXTRA_FIELD_64, 2);
    put_number(writer, wide_size, 2);
    put(writer, wide, wide_size);
}

Pieces zip_pieces(const NewZipEntry *entries, int count) {
    Writer writer = {0};
    uint64_t *offsets = ALLOCATE(uint64_t, count);
    uint32_t *crcs = ALLOCATE(uint32_t, count);
    for (int i = 0; i < count; i++) {
        const NewZipEntry *entry = &entries[i];
        offsets[i] = writer.at;
        crcs[i] = update_crc(update_crc(0, entry->head), entry->body);
        put_header(&writer, entry, crcs[i], NULL);
        put_piece(&writer, entry->head);
        put_piece(&writer, entry->body);
    }
    uint64_t directory = writer.at;
    for (int i = 0; i < count; i++)
        put_header(&writer, &entries[i], crcs[i], &offsets[i]);
    uint64_t end = writer.at;
    put_number(&writer, END_RECORD_64, 4);
    put_number(&writer, END_RECORD_64_SIZE - 12, 8); // the size of the rest
    put(&writer, (uint16_t[6]){VERSION_64, VERSION_64}, 12);
    put(&writer, (uint64_t[]){(uint64_t)count, (uint64_t)count, end - directory, directory}, 32);
    put(&writer, (uint32_t[]){END_LOCATOR_64, 0}, 8);
    put_number(&writer, end, 8);
    put(&writer, (uint32_t[]){1, END_RECORD, 0, UINT32_MAX, UINT32_MAX, UINT32_MAX}, 24); // from the count of disks on
    put_number(&writer, 0, 2);                                                            // no comment
    return writer.pieces;
}
