//! Takes instances out of this daemon as images, and puts other daemons' images into it. `reload`
//! and `moves` add the connection between the two daemons, and the rules for committing.

mod exporter;
mod importer;

pub(crate) use exporter::Exporter;
pub(crate) use importer::{Importer, Translation};
