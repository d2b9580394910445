//! `sql_in` and `sql_out`.
