//! Makes a thumbnail. This is ordinary Rust, which knows nothing of edgectl.

use image::{ImageError, ImageFormat, ImageReader, ImageResult, Limits};
use std::io::Cursor;
use std::num::NonZeroU32;

// A small file can claim to be a huge image.
const MAX_SIDE: u32 = 16_384;
const MAX_DECODED_BYTES: u64 = 64 << 20;

/// Decodes a PNG or a JPEG, and returns a PNG with no side over `size` pixels.
pub fn thumbnail(upload: &[u8], size: NonZeroU32) -> ImageResult<Vec<u8>> {
    let mut limits = Limits::default();
    limits.max_image_width = Some(MAX_SIDE);
    limits.max_image_height = Some(MAX_SIDE);
    limits.max_alloc = Some(MAX_DECODED_BYTES);
    let mut reader = ImageReader::new(Cursor::new(upload)).with_guessed_format()?;
    reader.limits(limits);

    let mut image = reader.decode()?;
    if image.width().max(image.height()) > size.get() {
        image = image.thumbnail(size.get(), size.get());
    }
    let mut png = Cursor::new(Vec::new());
    image.write_to(&mut png, ImageFormat::Png)?;
    Ok(png.into_inner())
}

/// The HTTP status for an upload that gave this error.
pub fn status_of(error: &ImageError) -> u16 {
    match error {
        ImageError::Limits(_) => 413,
        ImageError::Unsupported(_) => 415,
        _ => 400,
    }
}
