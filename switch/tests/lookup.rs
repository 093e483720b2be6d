//! For how long the lookup holds to what a plugin has answered.

#![cfg(test)]

use std::sync::Arc;
use switch::lookup::{Lookup, Policy, Verdict};
use switch::plugin::{Instruction, Map, Plugin, Program, Shape};
use switch::{Arrival, FlowKey, Route};

const PASS: u64 = 1;
const DROP: u64 = 2;
const CALL: u8 = 0x85;

fn op(opcode: u8, to: u8, from: u8, offset: i16, immediate: i32) -> Instruction {
    Instruction { opcode, registers: to | from << 4, offset, immediate }
}

fn shape() -> Shape {
    let [name, key_type, value_type] = [const { String::new() }; 3];
    let (kind, key_size, value_size, max_entries) = (1, 4, 1, 64);
    Shape { name, kind, key_size, value_size, max_entries, key_type, value_type, initial: vec![] }
}

/// Looks up the keys below `keys`, and answers with the time, which so shows when it was asked.
fn plugin(keys: i32) -> Plugin {
    let look_up = |key| {
        let (store, stack, add) = (op(0x62, 10, 0, -4, key), op(0xbf, 2, 10, 0, 0), 0x07);
        [store, op(0xb7, 1, 0, 0, 0), stack, op(add, 2, 0, 0, -4), op(CALL, 0, 0, 0, 1)]
    };
    let code = (0..keys).flat_map(look_up).chain([op(CALL, 0, 0, 0, 5), op(0x95, 0, 0, 0, 0)]);
    Plugin::new(Program { code: code.collect(), maps: vec![shape()] }, None)
}

fn publish(lookup: &mut Lookup, plugin: &Plugin) {
    lookup.adopt(&mut Arc::new(Policy { plugin: Some(plugin.clone()), ..Policy::default() }));
}

/// For a packet of the flow, to which the plugin would give this answer.
fn passes(lookup: &mut Lookup, flow: u32, answer: u64) -> bool {
    let key =
        FlowKey { client: u128::from(flow).to_be_bytes(), protocol: 17, ..Default::default() };
    let arrival = Arrival::new(Arrival::UNCLAIMED, key, Route::default(), Arrival::OPENS);
    lookup.find(&arrival, &[], answer).verdict == Verdict::Pass
}

#[test]
fn a_flood_of_single_packets_takes_no_established_flow_s_answer() {
    let (mut lookup, plugin) = (Lookup::default(), plugin(0));
    publish(&mut lookup, &plugin);
    assert!(passes(&mut lookup, 0, PASS) && passes(&mut lookup, 0, DROP));
    assert!(passes(&mut lookup, 1, PASS) && passes(&mut lookup, 2, PASS));
    (10..200_000).for_each(|flow| assert!(!passes(&mut lookup, flow, DROP)));
    assert!(passes(&mut lookup, 1, DROP));
    (200_000..500_000).for_each(|flow| assert!(!passes(&mut lookup, flow, DROP)));
    publish(&mut lookup, &plugin);
    assert_eq!([0, 1, 2].map(|flow| passes(&mut lookup, flow, DROP)), [true, true, false]);
}

#[test]
fn a_flow_in_use_outlasts_any_number_of_established_others() {
    let mut lookup = Lookup::default();
    publish(&mut lookup, &plugin(0));
    assert!([0, 0, 1, 1].iter().all(|&flow| passes(&mut lookup, flow, PASS)));
    for flow in 10..500_000 {
        assert!(passes(&mut lookup, flow, PASS) && passes(&mut lookup, flow, DROP));
        assert!(flow % 100_000 != 10 || passes(&mut lookup, 0, DROP));
    }
    assert_eq!([0, 1].map(|flow| passes(&mut lookup, flow, DROP)), [true, false]);
}

#[test]
fn only_an_edit_of_what_the_plugin_looked_up_has_it_asked_again() {
    let asks_again = |keys, edit: &dyn Fn(&mut Map)| {
        let (mut lookup, mut plugin) = (Lookup::default(), plugin(keys));
        Arc::make_mut(&mut plugin.maps[0]).set(&[0; 4], &[1]).unwrap();
        publish(&mut lookup, &plugin);
        assert!(passes(&mut lookup, 0, PASS) && passes(&mut lookup, 0, DROP));
        edit(Arc::make_mut(&mut plugin.maps[0]));
        publish(&mut lookup, &plugin);
        !passes(&mut lookup, 0, DROP)
    };
    let set = |key: u8, value| move |map: &mut Map| map.set(&[key, 0, 0, 0], &[value]).unwrap();
    let refill = |value| {
        move |map: &mut Map| {
            let old = std::mem::replace(map, Map::new(shape()));
            map.set(&[0; 4], &[value]).unwrap();
            map.inherit(&old);
        }
    };
    assert!(!asks_again(2, &set(0, 1)) && !asks_again(2, &set(2, 1)) && !asks_again(2, &refill(1)));
    assert!(asks_again(2, &set(0, 2)) && asks_again(2, &set(1, 1)) && asks_again(2, &refill(2)));
    assert!(asks_again(2, &|map| map.remove(&[0; 4]).unwrap()));
    // With more lookups than a record has room for, any edit counts.
    assert!(asks_again(30, &set(29, 1)) && !asks_again(30, &|_| {}));
}

/// Copies the answers that `old` has not saved yet, through a small page. Returns how many.
fn hand_over(old: &mut Lookup, new: &mut Lookup) -> usize {
    let (mut from, mut count) = (Some(0), 0);
    while let Some(start) = from {
        let mut page = Vec::with_capacity(7);
        from = old.save_answers(start, &mut page);
        new.restore_answers(&page);
        count += page.len();
    }
    count
}

#[test]
fn a_successor_gets_each_valid_answer_and_later_only_the_changes() {
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut old, mut old_plugin) = (Lookup::default(), plugin(1));
    publish(&mut old, &old_plugin);
    assert!(passes(&mut old, 5000, PASS));
    Arc::make_mut(&mut old_plugin.maps[0]).set(&[0; 4], &[1]).unwrap();
    publish(&mut old, &old_plugin);
    let answers: Vec<_> = (0..1000).map(|_| rng.u64(PASS..=DROP)).collect();
    let ask = |lookup: &mut Lookup, flow: u32| passes(lookup, flow, answers[flow as usize]);
    (0..900).for_each(|flow| _ = ask(&mut old, flow));

    // The first successor has failed.
    let mut new = Lookup::default();
    assert_eq!(hand_over(&mut old, &mut new), 900);
    publish(&mut new, &plugin(1));
    old.mark_answers_unsaved();
    assert_eq!(hand_over(&mut old, &mut new), 900);
    (890..1000).for_each(|flow| _ = ask(&mut old, flow));
    assert_eq!(hand_over(&mut old, &mut new), 110);

    for (flow, &answer) in (0..).zip(&answers) {
        assert_eq!(passes(&mut new, flow, PASS + DROP - answer), answer == PASS);
    }
    assert!(!passes(&mut new, 5000, DROP));
}
