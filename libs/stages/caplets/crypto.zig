//! Implements crypto.h with Zig's standard library.
const cpu = @import("builtin").cpu;
const crypto = @import("std").crypto;
const Aead = crypto.aead.chacha_poly.ChaCha20Poly1305;

// For x86-64 this is compiled once for each of hmac.c's choices.
comptime {
    if (cpu.has(.x86, .avx2)) {
        @export(&hmac, .{ .name = if (cpu.has(.x86, .sha)) "hmac_with_sha" else "hmac_with_avx2" });
    } else {
        @export(&hmac, .{ .name = if (cpu.arch == .x86_64) "hmac_plain" else "hmac_sha256" });
        for (.{ "seal", "unseal", "x25519" }) |name| @export(&@field(@This(), name), .{ .name = name });
    }
}

fn hmac(out: *[32]u8, key: [*]const u8, key_len: usize, data: [*]const u8, len: usize) callconv(.c) void {
    crypto.auth.hmac.sha2.HmacSha256.create(out, data[0..len], key[0..key_len]);
}

fn seal(key: *const [32]u8, nonce: *const [12]u8, clear: [*]const u8, clear_len: usize, text: [*]u8, len: usize) callconv(.c) void {
    Aead.encrypt(text[0..len], text[len..][0..16], text[0..len], clear[0..clear_len], nonce.*, key.*);
}

fn unseal(key: *const [32]u8, nonce: *const [12]u8, clear: [*]const u8, clear_len: usize, text: [*]u8, len: usize) callconv(.c) bool {
    Aead.decrypt(text[0..len], text[0..len], text[len..][0..16].*, clear[0..clear_len], nonce.*, key.*) catch return false;
    return true;
}

fn x25519(out: *[32]u8, secret: *const [32]u8, point: *const [32]u8) callconv(.c) bool {
    out.* = crypto.dh.X25519.scalarmult(secret.*, point.*) catch return false;
    return true;
}
