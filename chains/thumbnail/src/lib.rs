//! The stage: collects one upload, answers with its thumbnail, and ends the instance.

mod resize;

use fwp::{Request, Stage};
use std::num::NonZeroU32;

struct Thumbnailer {
    size: NonZeroU32,
    upload: Vec<u8>,
}

impl Stage for Thumbnailer {
    fn init() -> fwp::Result<Self> {
        let size = fwp::setting("size").and_then(|size| size.parse().ok());
        let size = size.ok_or("`size` must be a number of pixels, such as 128")?;
        Ok(Self { size, upload: Vec::new() })
    }

    fn on_request(&mut self, request: Request) -> fwp::Result {
        if request.method() != "POST" {
            request.respond(405, &[("Allow", "POST")], "POST a PNG or a JPEG.\n")?;
            return Ok(());
        }
        self.upload.extend_from_slice(request.body());
        if request.has_more() {
            return Ok(());
        }
        match resize::thumbnail(&self.upload, self.size) {
            Ok(png) => request.respond(200, &[("Content-Type", "image/png")], png)?,
            Err(error) => {
                let headers = [("Content-Type", "text/plain")];
                request.respond(resize::status_of(&error), &headers, format!("{error}\n"))?;
            }
        }
        // A proxy may send several users' uploads on one connection. This closes the connection, so
        // the next upload gets a fresh instance too.
        fwp::exit();
        Ok(())
    }
}

fwp::stage!(Thumbnailer);
