#![cfg(test)]

use fastrand::Rng;
use switch::{FlowKey, FlowTable, Flows, Route};

const INSTANCES: usize = 6;
const PER_INSTANCE: usize = 5;
const SPARE: usize = 9;
const PORTS: u16 = 12;

#[derive(Clone, Copy)]
struct Modelled {
    id: u32,
    conn: u32,
    port: u16,
    /// Whether a packet still finds it.
    attached: bool,
}

fn key(instance: usize, client_port: u16) -> FlowKey {
    FlowKey { client: [instance as u8; 16], client_port, ..FlowKey::default() }
}

fn find(flows: &[Modelled], port: u16) -> Option<usize> {
    flows.iter().position(|flow| flow.attached && flow.port == port)
}

#[test]
fn the_table_agrees_with_plain_lists() {
    let mut rng = Rng::with_seed(1);
    let mut table = FlowTable::new(INSTANCES, PER_INSTANCE, SPARE);
    let mut lists: [Flows; INSTANCES] = Default::default();
    // Each instance's flows, the oldest first.
    let mut model: [Vec<Modelled>; INSTANCES] = Default::default();
    let (mut at_own_limit, mut out_of_spares) = (0, 0);
    for now_ns in 0..20_000 {
        let spares_used: usize = model.iter().map(|flows| flows.len().saturating_sub(1)).sum();
        let (n, port) = (rng.usize(..INSTANCES), rng.u16(..PORTS));
        let (instance, list, flows) = (n as u32, &mut lists[n], &mut model[n]);
        let has_room = flows.is_empty() || (flows.len() < PER_INSTANCE && spares_used < SPARE);
        assert_eq!(table.has_room(list), has_room);
        match (rng.u8(..20), find(flows, port)) {
            (0, _) => {
                table.detach(list);
                flows.iter_mut().for_each(|flow| flow.attached = false);
            }
            (1, _) => flows.drain(..).for_each(|flow| table.remove(list, flow.id)),
            (2..6, Some(at)) => {
                let flow = Modelled { attached: false, ..flows.remove(at) };
                table.close(list, flow.id);
                assert!(table[flow.id].closed);
                flows.insert(0, flow);
            }
            (6..10, Some(at)) => {
                let flow = flows.remove(at);
                table.remove(list, flow.id);
                assert_eq!(table.find_conn(instance, flow.conn), None);
            }
            (_, Some(at)) => {
                let flow = flows.remove(at);
                table.touch(list, flow.id, Route::default(), now_ns);
                assert_eq!(table[flow.id].last_seen_ns, now_ns);
                flows.push(flow);
            }
            (_, None) => {
                if !has_room {
                    at_own_limit += usize::from(spares_used < SPARE);
                    out_of_spares += usize::from(flows.len() < PER_INSTANCE);
                    table.remove(list, flows.remove(0).id);
                }
                let conn = table.next_conn(list, instance);
                assert!(conn != 0 && flows.iter().all(|flow| flow.conn != conn));
                let id = table.add(list, instance, conn, key(n, port));
                flows.push(Modelled { id, conn, port, attached: true });
            }
        }
        for (n, flows) in model.iter().enumerate() {
            assert_eq!(lists[n].oldest().next(), flows.first().map(|flow| flow.id));
            assert_eq!(table.find(&key(n, port)), find(flows, port).map(|at| flows[at].id));
            for flow in flows {
                assert_eq!(table.find_conn(n as u32, flow.conn), Some(flow.id));
            }
        }
    }
    assert!(at_own_limit > 100 && out_of_spares > 100);
}

#[test]
fn conns_wrap_past_zero_and_those_in_use() {
    let (mut table, mut list) = (FlowTable::new(2, 4, 4), Flows::default());
    table.add(&mut list, 0, 1, key(0, 1));
    table.add(&mut list, 0, i32::MAX as u32, key(0, 2));
    assert_eq!(table.next_conn(&list, 0), 2);
    assert_eq!(table.find_conn(1, 1), None);
}
