//! Things that processors share by name, and that outlive their last user for long enough to survive a reload.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::rc::{Rc, Weak};
use std::time::Duration;

use tokio::sync::Notify;

const LINGER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Pool<T>(RefCell<Vec<Weak<Entry<T>>>>);

struct Entry<T> {
    name: String,
    item: T,
    users: Cell<usize>,
    released: Notify,
}

impl<T: Default + 'static> Pool<T> {
    pub fn lease(&self, name: &str) -> Lease<T> {
        let mut entries = self.0.borrow_mut();
        entries.retain(|entry| entry.strong_count() > 0);
        let known = entries.iter().filter_map(Weak::upgrade).find(|entry| entry.name == name);
        let entry = known.unwrap_or_else(|| {
            let entry =
                Rc::new(Entry { name: name.into(), item: T::default(), users: 0.into(), released: Notify::new() });
            entries.push(Rc::downgrade(&entry));
            tokio::task::spawn_local(keep(entry.clone()));
            entry
        });
        entry.users.update(|users| users + 1);
        Lease(entry)
    }
}

async fn keep<T>(entry: Rc<Entry<T>>) {
    loop {
        entry.released.notified().await;
        tokio::time::sleep(LINGER).await;
        if entry.users.get() == 0 {
            return;
        }
    }
}

pub struct Lease<T>(Rc<Entry<T>>);

impl<T> Lease<T> {
    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn is_alone(&self) -> bool {
        self.0.users.get() == 1
    }
}

impl<T> Deref for Lease<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.item
    }
}

impl<T> Drop for Lease<T> {
    fn drop(&mut self) {
        self.0.users.update(|users| users - 1);
        self.0.released.notify_one();
    }
}
