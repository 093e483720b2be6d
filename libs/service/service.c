/* The codec between Protocol Buffers' wire format and C structs, and the serving of procedures over
 * datagrams. The codec recurses only as deep as the tables nest, whatever the input. */
#include "codec.h"
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are copied as they are");

enum {
    MAX_VARINT = 10,   /* bytes, for 64 bits */
    MAX_VARINT_32 = 5, /* for a tag or a length */
};

/* The first byte of a reply. */
enum {
    REPLY_OK,
    REPLY_ERROR,
};

/* Protocol Buffers' wire types. */
enum wire {
    VARINT,
    FIXED64,
    LENGTH_DELIMITED,
    FIXED32 = 5
};

static enum wire wire_type_of(const struct service_field *field)
{
    if (field->type == SERVICE_FIXED)
        return field->size == 8 ? FIXED64 : FIXED32;
    return field->type < SERVICE_FIXED ? VARINT : LENGTH_DELIMITED;
}

/* Whether the bytes are valid UTF-8 without a zero, which would hide the rest of a string from
 * C. */
static bool is_text(const uint8_t *at, size_t len)
{
    for (const uint8_t *end = at + len; at < end;) {
        uint32_t code = *at++;
        if (code && code < 0x80)
            continue;
        int continuations = code >= 0xf0 ? 3 : code >= 0xe0 ? 2 : 1;
        if (code < 0xc2 || code > 0xf4 || end - at < continuations)
            return false;
        code &= 0x3f >> continuations;
        for (int i = 0; i < continuations; i++) {
            if (*at >> 6 != 2)
                return false;
            code = code << 6 | (*at++ & 0x3f);
        }
        /* Refuse overlong forms, code points past Unicode's last, and surrogates. */
        if (code < 2u << 5 * continuations || code > 0x10ffff || code >> 11 == 0xd800 >> 11)
            return false;
    }
    return true;
}

/* ---- Decoding, from the start of `in` ---- */

static bool take_varint(struct span *in, int max_bytes, uint64_t *value)
{
    *value = 0;
    for (int i = 0; i < max_bytes && in->start < in->end; i++) {
        *value |= (uint64_t)(*in->start & 0x7f) << 7 * i;
        if (*in->start++ < 0x80)
            return true;
    }
    return false;
}

/* Takes one value of this wire type: a varint into `value`, and any other's bytes into `part`. */
static bool take_value(struct span *in, enum wire wire, uint64_t *value, struct span *part)
{
    if (wire == VARINT)
        return take_varint(in, MAX_VARINT, value);
    uint64_t len = wire == FIXED64 ? 8 : 4;
    if (wire == LENGTH_DELIMITED) {
        if (!take_varint(in, MAX_VARINT_32, &len))
            return false;
    } else if (wire != FIXED64 && wire != FIXED32) {
        return false;
    }
    if (len > (size_t)(in->end - in->start))
        return false;
    *part = (struct span){in->start, in->start + len};
    in->start = part->end;
    return true;
}

static bool decode(const struct service_field *fields, struct span in, uint8_t *message);

static bool decode_value(const struct service_field *field, struct span *in, uint8_t *message)
{
    uint64_t value = 0;
    struct span part = {};
    uint8_t *to = message + field->offset;
    if (!take_value(in, wire_type_of(field), &value, &part))
        return false;
    if (field->shape == SERVICE_OPTIONAL)
        message[field->count_offset] = true;
    if (field->shape == SERVICE_REPEATED) {
        uint16_t *count = (uint16_t *)(message + field->count_offset);
        if (*count == field->max_count)
            return false;
        to += (*count)++ * field->size;
    }
    if (field->type == SERVICE_MESSAGE)
        return decode(field->fields, part, to);
    if (field->type < SERVICE_FIXED) {
        if (field->type == SERVICE_ZIGZAG)
            value = (field->size == 4 ? (uint32_t)value : value) >> 1 ^ -(value & 1);
        if (field->type == SERVICE_BOOL)
            value = value != 0;
        memcpy(to, &value, field->size);
        return true;
    }
    size_t len = (size_t)(part.end - part.start);
    if (field->type != SERVICE_FIXED && len > field->max_size)
        return false;
    memset(to, 0, field->size);
    if (field->type == SERVICE_BYTES) {
        *(uint16_t *)to = (uint16_t)len;
        to += sizeof(uint16_t);
    }
    memcpy(to, part.start, len);
    return field->type != SERVICE_STRING || is_text(to, len);
}

static bool decode(const struct service_field *fields, struct span in, uint8_t *message)
{
    while (in.start < in.end) {
        uint64_t tag, unused;
        struct span part = {};
        /* A tag is the field's number, which is never 0, and then three bits of wire type. */
        if (!take_varint(&in, MAX_VARINT_32, &tag) || tag > UINT32_MAX || tag < 8)
            return false;
        const struct service_field *field = fields;
        while (field->number && field->number != tag >> 3)
            field++;
        enum wire wire = tag & 7;
        if (field->number && wire == wire_type_of(field)) {
            if (!decode_value(field, &in, message))
                return false;
            continue;
        }
        if (!take_value(&in, wire, &unused, &part))
            return false;
        /* The wire type is not the field's own. Either this is a packed array, or it is an unknown
         * field and is skipped. */
        while (wire == LENGTH_DELIMITED && field->shape == SERVICE_REPEATED &&
               part.start < part.end)
            if (!decode_value(field, &part, message))
                return false;
    }
    return true;
}

/* ---- Encoding, backward from the end of `out`, so that a value's length is known by then ---- */

static bool put(struct span *out, const void *data, size_t len)
{
    if (len > (size_t)(out->end - out->start))
        return false;
    out->end -= len;
    memcpy(out->end, data, len);
    return true;
}

static bool put_varint(struct span *out, uint64_t value)
{
    uint8_t bytes[MAX_VARINT], len = 0;
    for (; value >= 0x80; value >>= 7)
        bytes[len++] = (uint8_t)value | 0x80;
    bytes[len++] = (uint8_t)value;
    return put(out, bytes, len);
}

static bool encode(const struct service_field *field, const uint8_t *message, struct span *out);

static bool encode_value(const struct service_field *field, const uint8_t *from, struct span *out)
{
    if (field->type == SERVICE_MESSAGE)
        return encode(field->fields, from, out);
    if (field->type == SERVICE_FIXED)
        return put(out, from, field->size);
    if (field->type == SERVICE_BYTES) {
        uint16_t len = *(const uint16_t *)from;
        return len <= field->max_size && put(out, from + sizeof len, len);
    }
    if (field->type == SERVICE_STRING) {
        size_t len = strnlen((const char *)from, field->size);
        return len <= field->max_size && is_text(from, len) && put(out, from, len);
    }
    uint64_t value = 0;
    memcpy(&value, from, field->size);
    if (field->size == 4 && field->type != SERVICE_UNSIGNED)
        value = (uint64_t)(int32_t)value;
    return put_varint(out, field->type == SERVICE_ZIGZAG ? value << 1 ^ -(value >> 63) : value);
}

/* How many values of the field to send. A plain field is left out if it is zero or empty. */
static size_t count_of(const struct service_field *field, const uint8_t *message)
{
    if (field->shape == SERVICE_REPEATED)
        return *(const uint16_t *)(message + field->count_offset);
    if (field->shape == SERVICE_OPTIONAL)
        return message[field->count_offset];
    size_t len = field->size;
    if (field->type == SERVICE_STRING)
        len = 1; /* its first character */
    else if (field->type == SERVICE_BYTES)
        len = sizeof(uint16_t); /* its length */
    bool is_zero = !memcmp(message + field->offset, &(uint64_t){0}, len);
    return is_zero ? 0 : 1;
}

static bool encode(const struct service_field *field, const uint8_t *message, struct span *out)
{
    for (; field->number; field++) {
        bool is_packed = field->shape == SERVICE_REPEATED && field->type < SERVICE_STRING;
        enum wire wire = is_packed ? LENGTH_DELIMITED : wire_type_of(field);
        size_t count = count_of(field, message);
        if (count > field->max_count)
            return false;
        for (uint8_t *end = out->end; count--;) {
            if (!encode_value(field, message + field->offset + count * field->size, out))
                return false;
            if (is_packed && count)
                continue; /* the whole array has one length and one tag */
            if ((wire == LENGTH_DELIMITED && !put_varint(out, (size_t)(end - out->end))) ||
                !put_varint(out, field->number << 3 | wire))
                return false;
            end = out->end;
        }
    }
    return true;
}

/* ---- For calls on streams. A board has none, and its compiler inlines the codec. ---- */

#ifndef ON_BOARD
bool service_is_text(const uint8_t *data, size_t len)
{
    return is_text(data, len);
}

bool service_decode(const struct service_field *fields, struct span in, void *message)
{
    return decode(fields, in, message);
}

bool service_encode(const struct service_field *fields, const void *message, struct span room,
                    struct span *encoded)
{
    encoded->end = room.end;
    bool fits = encode(fields, message, &room);
    encoded->start = room.end;
    return fits;
}
#endif

/* ---- Calls in datagrams ---- */

static void fail(const struct fwp_msg *msg, const char *why)
{
    uint8_t out[1 + MAX_ERROR_LEN] = {REPLY_ERROR};
    size_t len = strnlen(why, MAX_ERROR_LEN);
    memcpy(out + 1, why, len);
    fwp_reply(msg, out, 1 + len);
}

static void call(const struct service_procedure *procedure, const struct fwp_msg *msg,
                 struct span in)
{
    _Alignas(8) uint8_t request[procedure->request_size], reply[procedure->reply_size];
    uint8_t bytes[1 + procedure->max_encoded];
    struct span out = {bytes + 1, bytes + sizeof bytes};
    memset(request, 0, sizeof request);
    memset(reply, 0, sizeof reply);
    if (!decode(procedure->request, in, request))
        return fail(msg, "the arguments are malformed, or over their limits");
    const char *why = procedure->run(request, reply);
    if (why || !encode(procedure->reply, reply, &out))
        return fail(msg, why ? why : UNSENDABLE_RESULT);
    *--out.end = REPLY_OK;
    fwp_reply(msg, out.end, (size_t)(bytes + sizeof bytes - out.end));
}

void service_dispatch(const struct service_procedure *procedure, struct fwp_msg *msg)
{
    for (; procedure->name; procedure++) {
        size_t len = strlen(procedure->name);
        if (msg->len > len && msg->data[len] == '\n' && !memcmp(msg->data, procedure->name, len))
            return call(procedure, msg, (struct span){msg->data + len + 1, msg->data + msg->len});
    }
    fail(msg, "there is no such procedure");
}
