//! Counters in the form in which a daemon hands them to its successor. They go by name, so that a
//! newer daemon may have other counters. Gauges are left out, since the workers set them anew.

use super::{BUCKETS, Count, Counters, FIRST_COUNTER, end_of, increase};
use serde::{Deserialize, Serialize};
use std::sync::atomic::Ordering::Relaxed;
use strum::VariantArray;
use switch::Dropped;

/// The name of each of a daemon's counters, in the order of `Counters::without_gauges`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Names(Vec<String>);

impl Default for Names {
    fn default() -> Self {
        let counts = Count::VARIANTS[FIRST_COUNTER as usize..].iter();
        let counts = counts.map(|&count| <&str>::from(count).to_owned());
        let drops =
            Dropped::VARIANTS.iter().map(|&reason| format!("drop {}", <&str>::from(reason)));
        let latencies = (0..BUCKETS).map(|bucket| format!("under {}", end_of(bucket)));
        Self(counts.chain(drops).chain(latencies).collect())
    }
}

/// The counters that are not 0: each one's index in `Names`, and its value.
#[derive(Serialize, Deserialize)]
pub(crate) struct Saved(Vec<(usize, u64)>);

impl Saved {
    pub(crate) fn sum<'a>(all: impl IntoIterator<Item = &'a Counters>) -> Self {
        let sum = Counters::default();
        all.into_iter().for_each(|counters| sum.absorb(counters));
        let values = sum.without_gauges().map(|counter| counter.load(Relaxed)).enumerate();
        Self(values.filter(|&(_, value)| value != 0).collect())
    }
}

/// For each of another daemon's `Names`, the index of this daemon's counter of that name.
pub(crate) struct Adder(Vec<Option<usize>>);

impl Names {
    pub(crate) fn adder(&self) -> Adder {
        let Names(own) = Names::default();
        Adder(self.0.iter().map(|name| own.iter().position(|other| other == name)).collect())
    }
}

impl Adder {
    pub(crate) fn add(&self, saved: &Saved, to: &Counters) {
        for &(index, value) in &saved.0 {
            let own_index = self.0.get(index).copied().flatten();
            if let Some(counter) = own_index.and_then(|index| to.without_gauges().nth(index)) {
                increase(counter, value as usize);
            }
        }
    }
}

#[test]
fn a_counter_keeps_its_name_in_a_daemon_that_has_other_counters() {
    let names = ["unknown", "drop checksum", "under 6144", "crashed"];
    let names = Names(names.map(str::to_owned).into());
    let counters = Counters::default();
    counters.add(Count::Crashed, 1);
    names.adder().add(&Saved(vec![(0, 2), (1, 3), (2, 4), (3, 5), (4, 6)]), &counters);

    let Names(own) = Names::default();
    let Saved(values) = Saved::sum([&counters]);
    let values: Vec<_> = values.into_iter().map(|(index, value)| (&*own[index], value)).collect();
    assert_eq!(values, [("crashed", 6), ("drop checksum", 3), ("under 6144", 4)]);
}
