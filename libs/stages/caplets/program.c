/* The interpreter for a token's program (caplet.h): eBPF (RFC 9669) without calls, atomics or the
 * signed extensions. Nothing is verified ahead: each access and each step is checked as it happens.
 * The program sees made-up addresses, so it learns no real ones. */
#include "token.h"
#include <string.h>

enum {
    REQUEST_AT = 0x10000,
    STACK_AT = 0x20000,
    STACK_SIZE = 256,
};

enum class {
    LD,
    LDX,
    ST,
    STX,
    ALU,
    JMP,
    JMP32,
    ALU64
};

/* The other parts of an instruction's code, and whole codes. */
enum {
    SOURCE_IS_REGISTER = 0x08,
    MODE_MEM = 3,
    OPERATION_END = 0xd, /* a change of byte order */
    CODE_LOAD_IMMEDIATE_64 = 0x18,
    CODE_EXIT = 0x95,
    CODE_TO_LITTLE_ENDIAN = 0xd4,
};

struct instruction {
    uint8_t code;
    uint8_t registers; /* the destination in the low four bits, and the source in the high four */
    int16_t offset;
    int32_t immediate;
};

/* Sign-extends an operand, which has 64 bits if `is_wide` and otherwise 32. */
static int64_t as_signed(uint64_t value, bool is_wide)
{
    return is_wide ? (int64_t)value : (int32_t)value;
}

/* Applies an arithmetic operation to *a. Returns false for an unknown operation. */
static bool calculate(int operation, uint64_t *a, uint64_t b, bool is_wide)
{
    int shift = b & (is_wide ? 63 : 31);
    // clang-format off
    switch (operation) {
    case 0x0: *a += b; break;
    case 0x1: *a -= b; break;
    case 0x2: *a *= b; break;
    case 0x3: *a = b ? *a / b : 0; break;
    case 0x4: *a |= b; break;
    case 0x5: *a &= b; break;
    case 0x6: *a <<= shift; break;
    case 0x7: *a >>= shift; break;
    case 0x8: *a = -*a; break;
    case 0x9: *a = b ? *a % b : *a; break;
    case 0xa: *a ^= b; break;
    case 0xb: *a = b; break;
    case 0xc: *a = (uint64_t)(as_signed(*a, is_wide) >> shift); break;
    default: return false;
    }
    // clang-format on
    *a = is_wide ? *a : (uint32_t)*a;
    return true;
}

/* Whether a jump is taken: 1 or 0; or -1 for an operation that is not supported. */
static int compare(int operation, uint64_t a, uint64_t b, bool is_wide)
{
    int64_t signed_a = as_signed(a, is_wide), signed_b = as_signed(b, is_wide);
    // clang-format off
    switch (operation) {
    case 0x0: return is_wide ? 1 : -1; /* always; its 32-bit class is an extension */
    case 0x1: return a == b;
    case 0x2: return a > b;
    case 0x3: return a >= b;
    case 0x4: return (a & b) != 0;
    case 0x5: return a != b;
    case 0x6: return signed_a > signed_b;
    case 0x7: return signed_a >= signed_b;
    case 0xa: return a < b;
    case 0xb: return a <= b;
    case 0xc: return signed_a < signed_b;
    case 0xd: return signed_a <= signed_b;
    default: return -1;
    }
    // clang-format on
}

static bool convert_byte_order(struct instruction instruction, uint64_t *value)
{
    int bits = instruction.immediate;
    if (bits != 16 && bits != 32 && bits != 64)
        return false;
    bool swaps = instruction.code != CODE_TO_LITTLE_ENDIAN;
    *value = (swaps ? __builtin_bswap64(*value) : *value << (64 - bits)) >> (64 - bits);
    return true;
}

struct memory {
    const struct caplet *head;
    const uint8_t *body;
    uint8_t stack[STACK_SIZE];
};

/* Loads or stores *value, byte by byte. Only the stack is writable. Returns false on a fault. */
static bool access_memory(struct memory *memory, struct instruction instruction, uint64_t address,
                          uint64_t *value)
{
    static const uint8_t sizes[] = {4, 2, 1, 8};
    bool is_load = (instruction.code & 7) == LDX;
    uint8_t *bytes = (uint8_t *)value;
    if (instruction.code >> 5 != MODE_MEM)
        return false;
    for (int size = sizes[instruction.code >> 3 & 3]; size--; address++, bytes++) {
        uint64_t in_stack = address - STACK_AT, in_head = address - REQUEST_AT;
        uint64_t in_body = in_head - sizeof *memory->head;
        if (is_load && in_stack < STACK_SIZE)
            *bytes = memory->stack[in_stack];
        else if (in_stack < STACK_SIZE)
            memory->stack[in_stack] = *bytes;
        else if (is_load && in_head < sizeof *memory->head)
            *bytes = ((const uint8_t *)memory->head)[in_head];
        else if (is_load && in_body < memory->head->body_len)
            *bytes = memory->body[in_body];
        else
            return false;
    }
    return true;
}

bool program_allows(struct bytes code, const struct caplet *head, const uint8_t *body, int *steps)
{
    struct memory memory = {head, body, {}};
    uint64_t registers[16] = {[1] = REQUEST_AT, [10] = STACK_AT + STACK_SIZE};
    for (size_t at = 0, count = code.len / 8; at < count && (*steps)-- > 0; at++) {
        struct instruction instruction;
        memcpy(&instruction, code.at + at * 8, sizeof instruction);
        uint64_t *to = &registers[instruction.registers & 15];
        uint64_t from = registers[instruction.registers >> 4];
        uint64_t immediate = (uint64_t)instruction.immediate, offset = (uint64_t)instruction.offset;
        int class = instruction.code & 7, operation = instruction.code >> 4;
        bool is_wide = class == ALU64 || class == JMP;
        bool is_valid;
        uint64_t mask = is_wide ? UINT64_MAX : UINT32_MAX;
        uint64_t a = *to & mask;
        uint64_t b = (instruction.code & SOURCE_IS_REGISTER ? from : immediate) & mask;
        if (instruction.code == CODE_EXIT) {
            return (uint32_t)registers[0] != 0;
        } else if (class == JMP || class == JMP32) {
            int is_taken = compare(operation, a, b, is_wide);
            at += is_taken > 0 ? (size_t)offset : 0;
            is_valid = is_taken >= 0;
        } else if (class == ALU || class == ALU64) {
            if (operation == OPERATION_END) {
                is_valid = convert_byte_order(instruction, to);
            } else if (offset) {
                is_valid = false; /* one of the signed extensions */
            } else {
                *to = a;
                is_valid = calculate(operation, to, b, is_wide);
            }
        } else if (class == LDX) {
            *to = 0;
            is_valid = access_memory(&memory, instruction, from + offset, to);
        } else if (class != LD) {
            is_valid =
                access_memory(&memory, instruction, *to + offset, class == ST ? &immediate : &from);
        } else {
            /* A 64-bit constant, whose high half is the next instruction's immediate. */
            at++;
            if (instruction.code != CODE_LOAD_IMMEDIATE_64 || instruction.registers >> 4 ||
                at >= count)
                return false;
            *to = immediate;
            memcpy((uint8_t *)to + 4, code.at + at * 8 + 4, 4);
            is_valid = true;
        }
        if (!is_valid)
            return false;
    }
    return false;
}
