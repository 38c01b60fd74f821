# frozen_string_literal: true

require_relative "helper"
require "pathname"

class ValuesTest < ClocheTest
  def test_an_unknown_keyword_is_an_error
    assert_match(/alow/, assert_raises(ArgumentError) { Cloche::Sandbox.create(alow: ["a.test"]) }.message)
    error = assert_raises(Cloche::Error) { Cloche::Sandbox.create(workspace: { path: ".", hied: [] }) }
    assert_equal [:invalid_argument, "the nearest is `hide`"], [error.code, error.hint]
    assert_includes error.message, error.hint
  end

  def test_bad_values_are_refused_and_not_quoted
    ["marigold\xff", "marigold\xff".b, "marigold\x81".dup.force_encoding("Shift_JIS"), Object.new, Float::NAN].each do |value|
      error = assert_raises(Cloche::Error::InvalidArgument) do
        Cloche::Sandbox.create(secrets: [Cloche::Secret.new(name: "KEY", hosts: ["a.test"], value:)])
      end
      assert_includes error.message, "`secrets.value`"
      refute_includes error.message, "marigold"
      assert_nil error.cause
    end
  end

  def test_a_secret_does_not_print_its_value
    secret = Cloche::Secret.new(name: "KEY", hosts: ["a.test"], value: "marigold")
    printed, = capture_io { pp secret, [secret.to_s] }
    assert_includes printed, "KEY"
    refute_includes printed, "marigold"
  end

  def test_rubys_own_values_are_taken
    arguments = ["printf", "%s %s %s", "é".encode("ISO-8859-1"), "é".b, Pathname("a/b")]
    assert_equal "é é a/b", sandbox.exec(arguments, timeout: 121r / 2, env: { A: :b }).stdout
  end

  def test_results_match_patterns
    assert((sandbox.exec("sh", "-c", "echo hi; exit 2") in { exit_code: 2, stdout: "hi\n", signal: nil }))
  end
end
