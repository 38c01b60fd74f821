# frozen_string_literal: true

require_relative "helper"

class ExampleTest < Minitest::Test
  def test_long_lived_finds_its_sandbox_again
    example = File.expand_path("../../../sdk-examples/ruby/long_lived.rb", __dir__)
    counts = Array.new(2) { IO.popen([RbConfig.ruby, example, "example", "echo >>~/runs; wc -l <~/runs"], &:read) }
    Cloche::Sandboxes.remove("example")
    assert_equal ["1\n", "2\n"], counts
  end
end
