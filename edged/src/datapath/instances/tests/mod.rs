//! Tests of the instance table and its policies, with fake sandboxes and a simulated clock.

mod fakes;
mod model;
mod rules;
