//! crypto.h, from Zig's standard library.
const crypto = @import("std").crypto;
const Aead = crypto.aead.chacha_poly.ChaCha20Poly1305;

export fn hmac_sha256(out: *[32]u8, key: [*]const u8, key_len: usize, data: [*]const u8, len: usize) void {
    crypto.auth.hmac.sha2.HmacSha256.create(out, data[0..len], key[0..key_len]);
}

export fn seal(key: *const [32]u8, nonce: *const [12]u8, clear: [*]const u8, clear_len: usize, text: [*]u8, len: usize) void {
    Aead.encrypt(text[0..len], text[len..][0..16], text[0..len], clear[0..clear_len], nonce.*, key.*);
}

export fn unseal(key: *const [32]u8, nonce: *const [12]u8, clear: [*]const u8, clear_len: usize, text: [*]u8, len: usize) bool {
    Aead.decrypt(text[0..len], text[0..len], text[len..][0..16].*, clear[0..clear_len], nonce.*, key.*) catch return false;
    return true;
}

export fn x25519(out: *[32]u8, secret: *const [32]u8, point: *const [32]u8) bool {
    out.* = crypto.dh.X25519.scalarmult(secret.*, point.*) catch return false;
    return true;
}
