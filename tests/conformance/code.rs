use std::time::Duration;

use cloche::{Code, Sandbox};

use crate::boot;

#[tokio::test]
async fn python_keeps_its_state_through_a_time_out() {
    let sandbox = boot(Sandbox::builder()).await;
    assert_eq!(sandbox.run_code("x = 41; print('set')").await.unwrap().stdout, "set\n");
    let busy = Code::python("while True: pass").timeout(Duration::from_millis(300));
    let result = sandbox.run_code(busy).await.unwrap();
    assert!(result.timed_out && !result.state_lost, "{result:?}");
    assert_eq!(sandbox.run_code("x + 1").await.unwrap().value.as_deref(), Some("42"));
}
