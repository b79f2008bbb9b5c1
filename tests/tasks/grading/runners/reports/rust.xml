<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="nextest-run" tests="5" failures="2" errors="0" uuid="ed637c08-e5d8-4ac5-80df-be77843c3039" timestamp="2027-01-02T09:28:55.725+00:00" time="0.024">
    <testsuite name="calc" tests="3" disabled="0" errors="0" failures="1">
        <testcase name="tests::adds" classname="calc" timestamp="2027-01-02T09:28:55.725+00:00" time="0.005">
        </testcase>
        <testcase name="tests::fails" classname="calc" timestamp="2027-01-02T09:28:55.725+00:00" time="0.005">
            <failure message="thread &apos;tests::fails&apos; (8063) panicked at src/lib.rs:8:9" type="test failure with exit code 101">thread &apos;tests::fails&apos; (8063) panicked at src/lib.rs:8:9:
&lt;red&gt; ]]&gt; 
note: run with `RUST_BACKTRACE=1` environment variable to display a backtrace</failure>
            <rerunFailure timestamp="2027-01-02T09:28:55.733+00:00" time="0.005" message="thread &apos;tests::fails&apos; (8068) panicked at src/lib.rs:8:9" type="test failure with exit code 101">thread &apos;tests::fails&apos; (8068) panicked at src/lib.rs:8:9:
&lt;red&gt; ]]&gt; 
note: run with `RUST_BACKTRACE=1` environment variable to display a backtrace
                <system-out>
running 1 test
test tests::fails ... FAILED

failures:

failures:
    tests::fails

test result: FAILED. 0 passed; 1 failed; 0 ignored; 0 measured; 3 filtered out; finished in 0.00s

</system-out>
                <system-err>
thread &apos;tests::fails&apos; (8068) panicked at src/lib.rs:8:9:
&lt;red&gt; ]]&gt; 
note: run with `RUST_BACKTRACE=1` environment variable to display a backtrace
</system-err>
            </rerunFailure>
            <system-out>
running 1 test
test tests::fails ... FAILED

failures:

failures:
    tests::fails

test result: FAILED. 0 passed; 1 failed; 0 ignored; 0 measured; 3 filtered out; finished in 0.00s

</system-out>
            <system-err>
thread &apos;tests::fails&apos; (8063) panicked at src/lib.rs:8:9:
&lt;red&gt; ]]&gt; 
note: run with `RUST_BACKTRACE=1` environment variable to display a backtrace
</system-err>
        </testcase>
        <testcase name="tests::flaky" classname="calc" timestamp="2027-01-02T09:28:55.736+00:00" time="0.005">
            <flakyFailure timestamp="2027-01-02T09:28:55.730+00:00" time="0.005" message="thread &apos;tests::flaky&apos; (8066) panicked at src/lib.rs:17:9" type="test failure with exit code 101">thread &apos;tests::flaky&apos; (8066) panicked at src/lib.rs:17:9:
assertion failed: std::fs::create_dir(&quot;tried&quot;).is_err()
note: run with `RUST_BACKTRACE=1` environment variable to display a backtrace
                <system-out>
running 1 test
test tests::flaky ... FAILED

failures:

failures:
    tests::flaky

test result: FAILED. 0 passed; 1 failed; 0 ignored; 0 measured; 3 filtered out; finished in 0.00s

</system-out>
                <system-err>
thread &apos;tests::flaky&apos; (8066) panicked at src/lib.rs:17:9:
assertion failed: std::fs::create_dir(&quot;tried&quot;).is_err()
note: run with `RUST_BACKTRACE=1` environment variable to display a backtrace
</system-err>
            </flakyFailure>
        </testcase>
    </testsuite>
    <testsuite name="calc::api" tests="2" disabled="0" errors="0" failures="1">
        <testcase name="from_outside" classname="calc::api" timestamp="2027-01-02T09:28:55.741+00:00" time="0.005">
        </testcase>
        <testcase name="aborts" classname="calc::api" timestamp="2027-01-02T09:28:55.738+00:00" time="0.005">
            <failure message="process aborted with signal 6 (SIGABRT)" type="test abort">process aborted with signal 6 (SIGABRT)</failure>
            <rerunFailure timestamp="2027-01-02T09:28:55.744+00:00" time="0.005" message="process aborted with signal 6 (SIGABRT)" type="test abort">process aborted with signal 6 (SIGABRT)
                <system-out>
running 1 test
</system-out>
                <system-err></system-err>
            </rerunFailure>
            <system-out>
running 1 test
</system-out>
            <system-err></system-err>
        </testcase>
    </testsuite>
</testsuites>
