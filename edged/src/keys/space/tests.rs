//! How a key space follows its tables and moves, and what it tells a store.

use super::{Definition, KeySpace, Owner, PARTITIONS, Partition, PartitionStore};
use super::{Standing, lock};
use crate::keys::KeySpaces;
use std::sync::{Arc, Mutex};

/// The epochs in which it has been told to own partition 0, and `None` for each `disown`.
#[derive(Default)]
struct Store(Mutex<Vec<Option<u64>>>);

impl PartitionStore for Store {
    fn own(&self, _: Partition, epoch: u64) {
        lock(&self.0).push(Some(epoch));
    }

    fn disown(&self, _: Partition) {
        lock(&self.0).push(None);
    }
}

fn space_on(host: &str) -> Arc<KeySpace> {
    let spaces = KeySpaces::default();
    spaces.membership.join(host).unwrap();
    spaces.membership.set_lease(u64::MAX);
    spaces.get_or_add("t/c").unwrap()
}

fn list(space: &KeySpace, host: &str, epoch: u64, next: Option<&str>) {
    let mut owners = vec![None; PARTITIONS];
    owners[0] = Some(Owner { host: host.into(), epoch, next: next.map(Into::into) });
    let (store_id, secret) = ("s".into(), [1; 32]);
    let (session_lifetime_ns, new_session_lifetime_ns) = (0, 0);
    let definition =
        Definition { store_id, secret, session_lifetime_ns, new_session_lifetime_ns, owners };
    space.define(definition).unwrap();
}

#[test]
fn only_a_higher_epoch_undoes_a_move() {
    let (source, target, store) = (space_on("a"), space_on("b"), Arc::<Store>::default());
    list(&source, "a", 1, None);
    source.attach(store.clone(), "s").unwrap();
    assert!(source.hand_to_next(0, 1, "b").is_err() && target.receive(0, 1).is_err());

    [&source, &target].iter().for_each(|space| list(space, "a", 1, Some("b")));
    assert_eq!(source.pause(0).unwrap(), 1);
    list(&source, "a", 1, Some("b"));
    assert!(source.standing(0) == Standing::Waiting && source.may_run(0, 0));
    assert_eq!((source.hand_to_next(0, 1, "b").unwrap(), target.receive(0, 1).unwrap()), (2, 2));
    source.resume(0);
    for next in [Some("b"), None] {
        [&source, &target].iter().for_each(|space| list(space, "a", 1, next));
        assert_eq!(source.standing(0), Standing::Remote { peer: 1, epoch: 2 });
        assert!(!source.may_run(0, source.tenure(0)) && target.local_epoch(0) == Some(2));
    }
    list(&target, "b", 2, None);
    assert!(target.may_run(0, 0));

    [&source, &target].iter().for_each(|space| list(space, "a", 3, None));
    assert!(source.local_epoch(0) == Some(3) && !source.may_run(0, 0) && !target.may_run(0, 0));
    assert_eq!(*lock(&store.0), [Some(1), None, Some(3)]);
}

#[test]
fn a_successor_knows_of_a_move_that_the_table_lacks() {
    let (old, new) = (space_on("b"), space_on("b"));
    list(&old, "a", 1, Some("b"));
    old.receive(0, 1).unwrap();
    old.add_logouts(&[(7, 8)]).unwrap();
    let saved = serde_json::to_string(&old.save()).unwrap();
    new.restore(serde_json::from_str(&saved).unwrap()).unwrap();
    list(&new, "a", 1, Some("b"));
    assert_eq!(new.local_epoch(0), Some(2));
    assert_eq!(serde_json::to_string(&new.save()).unwrap(), saved);
}
