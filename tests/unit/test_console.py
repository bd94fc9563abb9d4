from trainlane import console


def test_the_headline_has_a_metric_that_only_the_task_knows():
    evaluation = {"samples": 8, "loss": 0.5, "psnr": 31.25, "base_loss": 2.0, "base_psnr": 9.0}
    assert console.headline(evaluation) == "loss 0.5000, psnr 31.25"


def test_the_headline_leaves_out_a_perfect_top_five():
    assert console.headline({"accuracy": 0.5, "top5_accuracy": 1.0}) == "accuracy 0.5000"
    assert console.headline({"accuracy": 0.5, "top5_accuracy": 0.7, "per_class": [{}] * 5}) == "accuracy 0.5000"


def test_the_headline_of_a_language_model_leads_with_its_answers():
    evaluation = {"loss": 1.0, "perplexity": 2.718, "last_number": 0.25}
    evaluation |= {"base_loss": 2.0, "base_perplexity": 7.389, "base_last_number": 0.02, "adapter_loss": 1.1}
    assert console.headline(evaluation) == "last_number 0.25 (base 0.02), perplexity 2.718 (base 7.389), loss 1.0000"
