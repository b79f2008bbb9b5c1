<?xml version="1.0" encoding="UTF-8"?>
<testsuite xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:noNamespaceSchemaLocation="https://maven.apache.org/surefire/maven-surefire-plugin/xsd/surefire-test-report.xsd" name="com.example.CalcTest" time="0.132" tests="7" errors="1" skipped="1" failures="1">
  <properties>
  </properties>
  <testcase name="adds" classname="com.example.CalcTest" time="0.02"/>
  <testcase name="fails" classname="com.example.CalcTest" time="0.008">
    <failure message="&amp;#27;[31m&lt;red&gt; &amp;#0; &lt;!ENTITY a &quot;b&quot;&gt;" type="org.opentest4j.AssertionFailedError"><![CDATA[org.opentest4j.AssertionFailedError: &amp#27;[31m<red> &amp#0; <!ENTITY a "b">
]]></failure>
  </testcase>
  <testcase name="skips" classname="com.example.CalcTest" time="0">
    <skipped message="void com.example.CalcTest.skips() is @Disabled"/>
  </testcase>
  <testcase name="takes{String}[1]" classname="com.example.CalcTest" time="0.023"/>
  <testcase name="takes{String}[2]" classname="com.example.CalcTest" time="0.001"/>
  <testcase name="throwsUp" classname="com.example.CalcTest" time="0.001">
    <error type="java.lang.IllegalStateException">java.lang.IllegalStateException
</error>
  </testcase>
  <testcase name="stays" classname="com.example.CalcTest$Inner" time="0.001"/>
</testsuite><?xml version="1.0" encoding="UTF-8"?>
<testsuite xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:noNamespaceSchemaLocation="https://maven.apache.org/surefire/maven-surefire-plugin/xsd/surefire-test-report.xsd" name="com.example.RerunTest" time="0.001" tests="2" errors="0" skipped="0" failures="1">
  <properties>
  </properties>
  <testcase name="adds" classname="com.example.RerunTest" time="0"/>
  <testcase name="flaky" classname="com.example.RerunTest" time="0">
    <failure message="expected: &lt;true&gt; but was: &lt;false&gt;" type="org.opentest4j.AssertionFailedError"><![CDATA[org.opentest4j.AssertionFailedError: expected: <true> but was: <false>
]]></failure>
  </testcase>
</testsuite>
